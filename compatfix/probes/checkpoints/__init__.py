"""The probes of `fixes.checkpoints`."""
