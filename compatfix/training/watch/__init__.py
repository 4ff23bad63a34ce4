"""The invariants of a training run, one a file, which `core.invariants` lists. They only look and tell."""

WATCH = "watch"
