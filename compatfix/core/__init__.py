"""The record of a bug, version ranges, the known releases and the catalogue."""
