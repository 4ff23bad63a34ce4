"""Saved files that do not load as what was saved: on another release, or under other names."""
