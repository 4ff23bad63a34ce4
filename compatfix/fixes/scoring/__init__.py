"""Evaluating and predicting."""

MODULES = ("eval_concatenation",)
