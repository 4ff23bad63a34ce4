"""Runs on several ranks or devices."""
