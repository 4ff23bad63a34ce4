"""The probes of `fixes.speed`."""
