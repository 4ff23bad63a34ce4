"""The probes of `fixes.loss`."""
