"""A prepared scheduler steps once for each rank, for its shorter epoch. One that takes a score counts it as often."""

from __future__ import annotations

import sys
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.fix import TRAINING, Fix
from compatfix.core.patching import intercept
from compatfix.core.versions import Span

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

    with intercept(prepared.scheduler, "step", once, _ID):
        return stock(prepared, *args, **kwargs)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A prepared ReduceLROnPlateau counts each metric once per rank.",
    symptom="No message is printed. The learning rate falls sooner than its patience says, even after the best score.",
    remedy="Each metric counts once.",
    upstream="https://github.com/huggingface/accelerate/issues/3797",
    affects=({"accelerate": Span("0.20.3")},),
    bites_if=[["own-loop", "several-ranks"]],
    hooks=(gate.around("accelerate.scheduler:AcceleratedScheduler.step", _step, when=TRAINING),),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
    only_if="a custom training loop prepares that scheduler on several ranks",
)
