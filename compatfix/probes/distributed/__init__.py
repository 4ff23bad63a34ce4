"""The probes of `fixes.distributed`."""
