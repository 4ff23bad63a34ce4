"""One module a bug, each with a `FIX` record, in folders by subject. Importing one imports no heavy library."""

# In the order in which their patches are installed. Each folder lists its own in `MODULES`.
SUBJECTS = (
    "loss",
    "steps",
    "distributed",
    "checkpoints",
    "scoring",
    "models",
    "files",
    "data",
    "speed",
    "legacy",
    "services",
)
