"""accelerate's optimizer wrapper forwards `train()` and `eval()` to optimizers that have neither."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import CLASH, Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher


def _if_it_has_modes(stock: Any, wrapper: Any) -> Any:
    return stock(wrapper) if callable(getattr(wrapper.optimizer, stock.__name__, None)) else None


def _patch(patcher: Patcher, module: Any) -> None:
    for mode in ("train", "eval"):
        patcher.wrap(module.AcceleratedOptimizer, mode, _if_it_has_modes)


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
    hooks=(Hook("accelerate.optimizer", _patch),),
    kind=CLASH,
)
