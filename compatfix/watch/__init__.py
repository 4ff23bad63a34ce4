"""The invariants of a training run, one a file, and the run's record. They only look, and only the user is told."""

WATCH = "watch"
RECORD = "run-record"
