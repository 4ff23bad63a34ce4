"""Trainer finds the names of the labels in the signature of `forward`, which a plain `PeftModel` hides."""

from __future__ import annotations

import sys
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "peft-eval-loss"


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    def init(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
        stock(trainer, *args, **kwargs)
        with fail_safe(_ID):
            wrapped = isinstance(trainer.model, getattr(sys.modules.get("peft"), "PeftModel", ()))
            if wrapped and trainer.args.label_names is None and not trainer.label_names:
                inner = type(trainer.model.get_base_model())
                found = {"label_names": trainer_module.find_labels(inner)}
                found["can_return_loss"] = trainer_module.can_return_loss(inner)
                if any(found.values()):
                    vars(trainer).update(found)
                    messages.acted(_ID)

    patcher.wrap(trainer_module.Trainer, "__init__", init)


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
    hooks=(Hook("transformers.trainer", _patch),),
    only_if="the adapter's config has no task_type",
)
