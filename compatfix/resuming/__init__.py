"""A resume in three parts: `checkpoint` reads a folder, `plan` decides, and `applying` carries that out in order."""

# The fixes that a plan is made of.
CUT, WEIGHTS, ADAPTERS, COMPILED = "resume-cut-checkpoint", "resume-weights", "resume-adapters", "compiled-names"
BATCH_SIZE, POSITION, STREAM, SHUFFLE = "resume-batch-size", "resume-position", "resume-stream", "resume-shuffle"
