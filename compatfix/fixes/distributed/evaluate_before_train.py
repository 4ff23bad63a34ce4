"""accelerate marks a model that it prepared for evaluation as prepared, and never wraps it for training."""

from __future__ import annotations

from typing import Any

from compatfix.core import gate, messages
from compatfix.core.fix import TRAINING, Fix, source
from compatfix.core.versions import Span
from compatfix.fixes.distributed._preparation import MARK, lacks_its_wrapper, unprepared


def _prepare_model(
    stock: Any, accelerator: Any, /, model: Any, device_placement: Any = None, evaluation_mode: bool = False
) -> Any:
    marked = not evaluation_mode and getattr(model, MARK, False)
    prepared = stock(accelerator, model, device_placement, evaluation_mode)
    if marked and prepared is model and lacks_its_wrapper(accelerator, model):
        prepared = stock(accelerator, unprepared(accelerator, model), device_placement, evaluation_mode)
        if not lacks_its_wrapper(accelerator, prepared):
            messages.acted(FIX.id)
    return prepared


FIX = Fix(
    id="evaluate-before-train",
    severity="lost-work",
    summary="evaluate() or predict() before train() turns DDP off, and every rank trains a model of its own.",
    symptom="No message is printed. The ranks' weights drift apart, and the saved model has seen one rank's data. A "
    "plain Accelerator loop that calls prepare_model(evaluation_mode=True) first is affected too, with DDP or "
    "FSDP.",
    remedy="A model that was only prepared for evaluation is wrapped, once, when it is prepared for training.",
    upstream=source("accelerate", "1.14.0", "accelerator.py"),
    affects=({"accelerate": Span("1.14.0")},),
    bites_if=[["several-ranks", "ddp", "evaluated-first"]],
    hooks=(
        gate.around(
            "accelerate.accelerator:Accelerator.prepare_model",
            _prepare_model,
            when=TRAINING,
            takes=("device_placement", "evaluation_mode"),
        ),
    ),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
)
