"""Tokenizers that do not follow their files or arguments."""
