"""Text encoders. Each has its network, its tokenizer and the recognition of its files."""
