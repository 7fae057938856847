"""Between text and tokens: the tokenizer, chat templates, and decoding a stream up to its stop strings."""
