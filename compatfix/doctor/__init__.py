"""What the records say about a stack. Offline, and without importing torch."""
