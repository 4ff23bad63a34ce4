"""The probes of `fixes.files`."""
