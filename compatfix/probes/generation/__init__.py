"""Generation, and training on what is generated."""
