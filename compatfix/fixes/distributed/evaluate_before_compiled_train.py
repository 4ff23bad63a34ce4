"""With `torch_compile`, evaluating leaves the compiled model in `model_wrapped`, which Trainer takes for DDP."""

from __future__ import annotations

from compatfix.core import messages
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span
from compatfix.fixes.distributed._preparation import lacks_its_wrapper, unprepared
from compatfix.training import runs

_ID = "evaluate-before-compiled-train"


def _start(run: runs.Run) -> None:
    trainer = run.trainer
    wrapped, accelerator = trainer.model_wrapped, trainer.accelerator
    only_compiled = wrapped is not trainer.model and getattr(wrapped, "_orig_mod", None) is trainer.model
    if (
        only_compiled
        and accelerator.state.dynamo_plugin.backend.value != "NO"
        and lacks_its_wrapper(accelerator, wrapped)
    ):
        trainer.model_wrapped = unprepared(accelerator, wrapped)
        messages.acted(
            _ID, "After the evaluation, each rank would have trained its own model; they now train the same one"
        )


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="With torch_compile, evaluate() or predict() before train() turns DDP off.",
    symptom="No message is printed. Every rank trains a model of its own, whichever accelerate is installed.",
    remedy="The model that was compiled for evaluation is set aside, and training prepares it afresh.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["several-ranks", "ddp", "compiled", "evaluated-first"]],
    hooks=runs.subscribe(_start),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
)
