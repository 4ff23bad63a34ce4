"""A prepared scheduler steps once for each rank, for its shorter epoch. One that takes a score counts it as often."""

from __future__ import annotations

import sys
from typing import Any

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher, intercept

_ID = "plateau-per-rank"


def _step(stock: Any, prepared: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(prepared.scheduler, sys.modules["torch"].optim.lr_scheduler.ReduceLROnPlateau):
        return stock(prepared, *args, **kwargs)
    counted = False

    def once(step: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal counted
        if counted:
            return messages.acted(
                _ID, "ReduceLROnPlateau would have counted each metric once per rank", "it now counts it once"
            )
        counted = True
        return step(*args, **kwargs)

    with intercept(prepared.scheduler, "step", once):
        return stock(prepared, *args, **kwargs)


def _patch(patcher: Patcher, scheduler_module: Any) -> None:
    patcher.wrap(scheduler_module.AcceleratedScheduler, "step", _step)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A prepared ReduceLROnPlateau counts each metric once per rank.",
    symptom="No message is printed. The learning rate falls sooner than its patience says, even after the best score.",
    remedy="Each metric counts once.",
    upstream="https://github.com/huggingface/accelerate/issues/3797",
    affects=({"accelerate": Span("0.20.3")},),
    bites_if=[["own-loop", "several-ranks"]],
    hooks=(Hook("accelerate.scheduler", _patch),),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
    only_if="a custom training loop prepares that scheduler on several ranks",
)
