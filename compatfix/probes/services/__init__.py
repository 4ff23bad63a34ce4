"""The probes of the watch and the record."""
