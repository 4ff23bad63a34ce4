"""From 4.46 length grouping also shuffles what is evaluated, and nothing puts the rows back.

The sampler is replaced, not the result sorted: code that sorts it back by the loader's order then stays right.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "prediction-order"

# Whether the loader that is being made only serves a mean loss, for which grouping is faster and as good.
_loss_only: ContextVar[bool] = ContextVar("loss_only", default=False)


def _eval_dataloader(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    token = _loss_only.set(trainer.compute_metrics is None)
    try:
        return stock(trainer, *args, **kwargs)
    finally:
        _loss_only.reset(token)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    grouped = trainer_module.LengthGroupedSampler

    def eval_sampler(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        sampler = stock(*args, **kwargs)
        if type(sampler) is not grouped or _loss_only.get():
            return sampler
        messages.acted(_ID, "predictions were shuffled by length grouping", "they now come in the dataset's order")
        return sys.modules["torch"].utils.data.SequentialSampler(range(len(sampler)))

    patcher.wrap(trainer_module.Trainer, "_get_eval_sampler", eval_sampler)
    patcher.wrap(trainer_module.Trainer, "get_eval_dataloader", _eval_dataloader)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="Under length grouping, predict() returns the examples in a random order.",
    symptom="No message is printed. Predictions belong to other examples of the dataset.",
    remedy="predict() and compute_metrics get the dataset's order. An evaluation of the loss alone stays grouped.",
    upstream=issue(33514),
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["length-grouping", "predicted"]],
    hooks=(Hook("transformers.trainer", _patch),),
    only_if="you group by length",
)
