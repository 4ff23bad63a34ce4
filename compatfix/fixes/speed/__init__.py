"""Waits outside the training step. Each of these fixes gives the same result with less work."""

MODULES = ("length_grouping", "slow_decoding", "tokenizer_length")
