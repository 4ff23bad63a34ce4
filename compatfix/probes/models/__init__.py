"""The probes of `fixes.models`."""
