"""Up to 4.54 each evaluation prepares a new loader. The accelerator keeps them all, and so their workers live on."""

from __future__ import annotations

from functools import partial

from compatfix.core import gate
from compatfix.core.calls import SAME_RESULT, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training.runs import loaders

_ID = "eval-workers-leak"


def _release(call: Call) -> Edit | None:
    leaks = call.instance.args.dataloader_persistent_workers
    return Edit(SAME_RESULT, action=partial(loaders.release, call.instance, call.result)) if leaks else None


FIX = Fix(
    id=_ID,
    severity="waste",
    summary="Every evaluation starts data workers that never end.",
    symptom='Processes and memory grow with each evaluation, until "OSError: [Errno 24] Too many open files".',
    errors=["Too many open files"],
    remedy="The workers of an evaluation end when the next one begins.",
    upstream=issue(28469),
    affects=({"transformers": Span("4.38.0", "4.55.0")},),
    bites_if=[["evaluated", "persistent-workers"]],
    hooks=(gate.after("transformers.trainer:Trainer.get_eval_dataloader Trainer.get_test_dataloader", _release),),
    only_if="dataloader_persistent_workers is on",
)
