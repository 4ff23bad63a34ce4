"""Upstream's own tests as users' programs: one that passes on the stock packages must pass with compatfix."""
