"""Evaluating and predicting."""
