"""The tokenizer and its special tokens."""
