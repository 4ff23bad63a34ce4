"""What compatfix adds to every run."""
