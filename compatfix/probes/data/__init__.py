"""The probes of `fixes.data`."""
