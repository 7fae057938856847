"""GGUF, the file format of llama.cpp: a whole model with its settings and tokenizer."""
