"""The record of a fault, version ranges, the known releases and the catalogue."""
