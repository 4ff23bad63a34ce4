"""With `torch_compile`, evaluating leaves the compiled model in `model_wrapped`, which Trainer takes for DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..fix import Fix, Hook, source
from ..patching import Patcher
from ..versions import Span
from .common.preparation import lacks_its_wrapper, unprepared


@contextmanager
def _training(trainer: Any) -> Iterator[None]:
    wrapped, accelerator = trainer.model_wrapped, trainer.accelerator
    only_compiled = wrapped is not trainer.model and getattr(wrapped, "_orig_mod", None) is trainer.model
    if (
        only_compiled
        and accelerator.state.dynamo_plugin.backend.value != "NO"
        and lacks_its_wrapper(accelerator, wrapped)
    ):
        trainer.model_wrapped = unprepared(accelerator, wrapped)
    yield


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.around(trainer_module.Trainer, "_inner_training_loop", _training)


FIX = Fix(
    id="evaluate-before-compiled-train",
    severity="lost-work",
    summary="With torch_compile, evaluate() or predict() before train() turns DDP off.",
    symptom="No message is printed. Every rank trains a model of its own, whichever accelerate is installed.",
    remedy="The model that was compiled for evaluation is set aside, and training prepares it afresh.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    hooks=(Hook("transformers.trainer", _patch),),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
)
