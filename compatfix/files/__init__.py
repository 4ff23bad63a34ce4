"""Loading and saving: one wrapper each, and the formats of the files."""
