"""A resume in three parts: `checkpoint` reads a folder, `plan` decides, and `applying` carries that out in order."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import Call
from compatfix.core.gate import Stages
from compatfix.training import runs
from compatfix.training.runs import train_loader

# The fixes that a plan is made of.
CUT, WEIGHTS, ADAPTERS, COMPILED = "resume-cut-checkpoint", "resume-weights", "resume-adapters", "compiled-names"
BATCH_SIZE, POSITION, STREAM, SHUFFLE = "resume-batch-size", "resume-position", "resume-stream", "resume-shuffle"

_APPLYING = "compatfix.training.resuming.applying"
BEFORE_WEIGHTS = Stages[Call]("before resumed weights")  # of Trainer's `_load_from_checkpoint`
HOOK = gate.installing("transformers.trainer", f"{_APPLYING}:install", "resuming")
HOOKS = (
    HOOK,
    runs.HOOK,
    *train_loader.BEFORE_RUN.add(f"{_APPLYING}:before_loader", train_loader.HOOK, name="resuming"),
    *train_loader.OF_RUN.add(f"{_APPLYING}:after_loader", train_loader.HOOK, name="resuming"),
    *runs.subscribe(f"{_APPLYING}:start", "resuming"),
)
