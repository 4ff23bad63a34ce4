"""`compatfix migrate`: `finding` lists the changes that code needs, and `rewriting` makes the proved ones."""
