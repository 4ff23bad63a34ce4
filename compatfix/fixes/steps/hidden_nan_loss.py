"""`logging_nan_inf_filter` leaves a non-finite loss out of the log without a word.

Trainer tests each micro-batch's loss itself, so nothing more is read from the device: this only notices which
branch it took. In the training loop, only the branch that hides a loss subtracts `_globalstep_last_logged`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher, intercept


class _Overheard(int):
    def __rsub__(self, other: int) -> int:
        if sys._getframe(1).f_code.co_name in ("_inner_training_loop", "_run_epoch"):
            messages.say_once(
                "a training loss was NaN or infinite. Trainer's logging_nan_inf_filter hides that: the log shows "
                "the average of earlier losses, or 0.0. Set logging_nan_inf_filter=False to see it.",
                any_rank=True,
            )
        return other - int(self)


@contextmanager
def _training(trainer: Any) -> Iterator[None]:
    def make_it(kind: type) -> None:
        if hasattr(trainer, "_globalstep_last_logged"):
            trainer._globalstep_last_logged = kind(trainer._globalstep_last_logged)

    def after_it_is_set(stock: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        make_it(_Overheard)
        return result

    with ExitStack() as stack:
        stack.callback(make_it, int)
        stack.enter_context(intercept(trainer.callback_handler, "on_train_begin", after_it_is_set))
        stack.enter_context(intercept(trainer, "log", after_it_is_set))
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
