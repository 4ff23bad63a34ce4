"""`compatfix.json`, which a run leaves beside its weights. docs/run-record.md describes it. Reading needs no torch."""

RECORD = "run-record"  # the id under which it is turned off
NAME = "compatfix.json"
SCHEMA = 1
TRACED_STEPS = 3
INTERRUPTED = (130, -2)  # the exit statuses of Ctrl-C
