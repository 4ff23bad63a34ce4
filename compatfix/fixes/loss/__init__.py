"""How a model's own loss is chosen, placed and lined up with its labels."""
