"""The invariants of a training run, one a file. They only look, and only the user is told."""

WATCH = "watch"
