"""The batches that Trainer draws for a step are not the ones that it steps on.

Up to 4.51 it sizes an epoch's last window by the number of examples rather than batches. And it steps when a
counter says so, not at the end of what it drew, so a short window runs on into the next. 5.27.1 steps at the end
of every window, and this fix makes earlier releases do the same.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span, loaded_in
from compatfix.runtime.patching import Patcher, intercept
from compatfix.scaling import WINDOW, backends


class _Window(list):  # type: ignore[type-arg]
    """Batches that decide when Trainer steps.

    Trainer's test is `counter % args.gradient_accumulation_steps == 0`, on a local variable, and it is the first
    thing in its loop over this list. So the argument is 1 or huge from the moment that a batch is taken until the
    next statement, which tells accelerate the outcome. No other code runs in between.
    """

    trainer: Any

    def __iter__(self) -> Iterator[Any]:
        accelerator = self.trainer.accelerator
        arguments, state = vars(self.trainer.args), accelerator.gradient_state
        steps = arguments["gradient_accumulation_steps"]

        def decided(sync: bool) -> None:
            restore()
            state._set_sync_gradients(sync)
            accelerator.step = accelerator.gradient_accumulation_steps - 1 if sync else 0  # for accumulate()

        def restore() -> None:
            if vars(state).pop("_set_sync_gradients", None):
                arguments["gradient_accumulation_steps"] = steps

        try:
            for index in range(len(self)):
                vars(state)["_set_sync_gradients"] = decided
                arguments["gradient_accumulation_steps"] = 1 if index == len(self) - 1 else sys.maxsize
                yield self[index]
        finally:
            restore()


def _draw(trainer: Any, get_batch_samples: Any, iterator: Any, number: int, *args: Any, **kwargs: Any) -> Any:
    steps = trainer.args.gradient_accumulation_steps
    if loaded_in("transformers", Span(fixed="4.52.0")):
        number = steps
    batches, count = get_batch_samples(iterator, number, *args, **kwargs)
    # 4.46 counts batches across epochs, so after one short window its counter is off for all that follow.
    if isinstance(batches, list) and len(batches) < steps + loaded_in("transformers", Span(fixed="4.47.0")):
        batches = _Window(batches[:])
        batches.trainer = trainer
    return batches, count


@contextmanager
def _training(trainer: Any) -> Iterator[None]:
    active = backends.in_force(trainer, [WINDOW])
    with intercept(trainer, "get_batch_samples", partial(_draw, trainer)) if active else nullcontext():
        yield


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.around(trainer_module.Trainer, "_inner_training_loop", _training)


FIX = Fix(
    id=WINDOW,
    severity="wrong-training",
    summary="A short last accumulation window is dropped, or runs on into the next epoch's first step.",
    symptom="When the accumulation steps do not divide an epoch, 4.46-4.51 draw batches and never train on them. "
    "Up to 5.27.0, a stream that ends in the middle of a window makes the next step hold too many batches.",
    remedy="Trainer steps at the end of every window, short or not. The planned number of steps and the "
    "learning-rate schedule stay as they are.",
    upstream=source("transformers", "4.51.3", "trainer.py"),
    affects=({"transformers": Span("4.46.0", "5.27.1")},),
    hooks=(Hook("transformers.trainer", _patch),),
    changes_numbers=True,
)
