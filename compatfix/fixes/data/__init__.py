"""Shuffling, batching and scoring."""
