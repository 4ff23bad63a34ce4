"""4.46.2 has the test for `no_sync` inverted: it reduces every micro-batch but the last."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from compatfix.core import messages
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span
from compatfix.training import runs

_ID = "ddp-last-batch-sync"


def _start(run: runs.Run) -> None:
    from compatfix.training.runs import engines

    trainer = run.trainer
    if not engines.for_fixes(trainer, run.fix_ids) or trainer.accelerator.num_processes == 1:
        return
    accelerator = trainer.accelerator
    no_sync, in_step = accelerator.no_sync, False

    def ignored(stock: Any, model: Any) -> Any:
        return stock(model) if in_step else nullcontext()

    def training_step(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal in_step
        in_step = True
        with nullcontext() if accelerator.sync_gradients else no_sync(model):
            loss = stock(model, *args, **kwargs)
        in_step = False
        return loss

    run.intercept(accelerator, "no_sync", ignored)
    run.intercept(trainer, "training_step", training_step)
    messages.acted(_ID, "The ranks would have drifted apart", "each step's gradient is now averaged over them")


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="On several ranks, the gradient of a step's last micro-batch is never reduced, so they drift apart.",
    symptom="Each rank ends with other weights, and the saved model has learned too little from all ranks but the "
    "first. Without accumulation, no gradient is ever reduced.",
    remedy="Gradients are reduced on the micro-batch that Trainer steps after, and on no other.",
    upstream=source("transformers", "4.46.2", "trainer.py"),
    affects=({"transformers": Span("4.46.2", "4.46.3")},),
    bites_if=[["several-ranks", "ddp"]],
    hooks=runs.subscribe(_start),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
)
