"""Between text and tokens: the tokenizer, chat templates, stop strings, grammars and tool calls."""
