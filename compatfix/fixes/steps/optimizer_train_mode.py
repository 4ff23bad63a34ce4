"""accelerate's optimizer wrapper forwards `train()` and `eval()` to optimizers that have neither."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import CLASH, Fix, issue
from compatfix.core.versions import Span


def _if_it_has_modes(stock: Callable[..., object], wrapper: Any) -> object:
    if callable(getattr(wrapper.optimizer, stock.__name__, None)):
        return stock(wrapper)
    messages.helped(FIX.id, RAISES)
    return None


FIX = Fix(
    id="optimizer-train-mode",
    severity="crash",
    summary="Training crashes at the first step, because the optimizer has no train() method.",
    symptom="\"'AdamW' object has no attribute 'train'\".",
    errors=["AdamW object has no attribute train"],
    remedy="train() and eval() reach only the optimizers that have them.",
    upstream=issue(33620),
    affects=({"transformers": Span("4.45.0"), "accelerate": Span("0.30.0", "0.34.0")},),
    bites_if=[["always"]],
    hooks=(gate.around("accelerate.optimizer:AcceleratedOptimizer.train AcceleratedOptimizer.eval", _if_it_has_modes),),
    kind=CLASH,
)
