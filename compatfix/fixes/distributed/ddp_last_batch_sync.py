"""4.46.2 has the test for `no_sync` inverted: it reduces every micro-batch but the last."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher, intercept
from compatfix.scaling import backends

_ID = "ddp-last-batch-sync"


@contextmanager
def _training(trainer: Any) -> Iterator[None]:
    if not backends.in_force(trainer, [_ID]):
        yield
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

    with intercept(accelerator, "no_sync", ignored), intercept(trainer, "training_step", training_step):
        yield


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.around(trainer_module.Trainer, "_inner_training_loop", _training)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="On several ranks, the last micro-batch of a step is never reduced, so the ranks drift apart.",
    symptom="Each rank ends with other weights, and the saved model has learned too little from all ranks but the "
    "first. Without accumulation, no gradient is ever reduced.",
    remedy="Gradients are reduced on the micro-batch that Trainer steps after, and on no other.",
    upstream=source("transformers", "4.46.2", "trainer.py"),
    affects=({"transformers": Span("4.46.2", "4.46.3")},),
    hooks=(Hook("transformers.trainer", _patch),),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
)
