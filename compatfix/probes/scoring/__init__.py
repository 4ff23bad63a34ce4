"""The probes of `fixes.scoring`."""
