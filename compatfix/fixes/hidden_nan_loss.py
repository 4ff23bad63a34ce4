"""`logging_nan_inf_filter` leaves a non-finite loss out of the log without a word.

Trainer already asks `if torch.isnan(loss) or torch.isinf(loss)` after each micro-batch. The loss that it is handed
here overhears the answer, so nothing more is read from the device.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

from .. import notices
from ..fix import Fix, Hook, source
from ..patching import Patcher, intercept
from ..versions import Span


@cache
def _listening_type() -> Any:
    import torch

    plain = torch._C._disabled_torch_function_impl

    class Answer(torch.Tensor):
        __torch_function__ = plain

        def __bool__(self) -> bool:
            if answer := bool(super().__bool__()):
                notices.say_once(
                    "a training loss was NaN or infinite. Trainer's logging_nan_inf_filter hides that: the log shows "
                    "the average of earlier losses, or 0.0. Set logging_nan_inf_filter=False to see it.",
                    any_rank=True,
                )
            return answer

    class Listening(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = plain(function, types, args, kwargs or {})
            return result.as_subclass(Answer) if function is torch.isnan or function is torch.isinf else result

    return Listening


def _training_step(stock: Any, *args: Any, **kwargs: Any) -> Any:
    loss = stock(*args, **kwargs)
    ordinary = type(loss) is sys.modules["torch"].Tensor and not loss.requires_grad
    return loss.as_subclass(_listening_type()) if ordinary else loss


@contextmanager
def _training(trainer: Any) -> Iterator[None]:
    filtered = trainer.args.logging_nan_inf_filter and trainer.args.device.type != "xla"
    with intercept(trainer, "training_step", _training_step) if filtered else nullcontext():
        yield


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.around(trainer_module.Trainer, "_inner_training_loop", _training)


FIX = Fix(
    id="hidden-nan-loss",
    severity="waste",
    summary="A NaN or infinite loss is logged as 0.0 or as the recent average, so a dead run looks alive.",
    symptom="The log shows 'loss': 0.0, often with 'grad_norm': nan, and training goes on.",
    remedy="One warning when the filter first hides a loss. The log itself is unchanged.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.31.0")},),
    hooks=(Hook("transformers.trainer", _patch),),
)
