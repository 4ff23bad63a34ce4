"""Trainer finds the names of the labels in the signature of `forward`, which a plain `PeftModel` hides."""

from __future__ import annotations

import sys

from compatfix.core import gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span

_ID = "peft-eval-loss"


def _find_labels(call: Call) -> Edit | None:
    trainer, utilities = call.instance, sys.modules["transformers.utils"]
    is_wrapped = isinstance(trainer.model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    if not is_wrapped or trainer.args.label_names is not None or trainer.label_names:
        return None
    inner = type(trainer.model.get_base_model())
    found = {"label_names": utilities.find_labels(inner), "can_return_loss": utilities.can_return_loss(inner)}
    return (
        Edit(CONTRADICTS, assign=[(vars(trainer), *entry) for entry in found.items()]) if any(found.values()) else None
    )


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A PEFT model has no eval_loss, and compute_metrics is never called.",
    symptom='The validation loss is "No log", or "KeyError: \'eval_loss\'" when the best model is to be kept.',
    errors=["KeyError: eval_loss"],
    remedy="The labels' names are read from the model under the adapter, unless you give label_names.",
    upstream=issue(33420),
    affects=({"transformers": Span("4.38.0", "4.55.0"), "peft": Span()},),
    bites_if=[["evaluated", "adapter-without-task"]],
    hooks=(gate.after("transformers.trainer:Trainer.__init__", _find_labels),),
    only_if="the adapter's config has no task_type",
)
