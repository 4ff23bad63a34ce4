"""Saved files: what they hold, and how their settings are spelled by release. Importing it loads no torch."""
