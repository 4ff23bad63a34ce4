"""What runs while a model trains: the loop, the scaling of its loss, resuming, the watch and `check`."""
