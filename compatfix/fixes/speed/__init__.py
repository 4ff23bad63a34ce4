"""Waits outside the training step. Each of these fixes gives the same result with less work, or shows its progress."""

MODULES = ("length_grouping", "resume_progress", "slow_decoding", "tokenizer_length")
