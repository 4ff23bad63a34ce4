"""The probes of `fixes.legacy`."""
