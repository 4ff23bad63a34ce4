"""Waits outside the training step. Each of these fixes gives the same result with less work, or shows its progress."""
