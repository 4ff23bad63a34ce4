"""The probes of `fixes.steps`."""
