"""Replacing and restoring code in this process, the hook on a training run, and messages."""
