"""The batches that Trainer draws for a step are not the ones that it steps on.

Up to 4.51 it sizes an epoch's last window by the number of examples rather than batches. And it steps when a
counter says so, not at the end of what it drew, so a short window runs on into the next. 5.27.1 steps at the end
of every window, and this fix makes earlier releases do the same.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from compatfix.core import messages
from compatfix.core.fix import Fix, issue
from compatfix.core.protocols import Trainer
from compatfix.core.versions import Span, loaded_in
from compatfix.fixes.steps import cut_window
from compatfix.training import runs
from compatfix.training.runs import engines

WINDOW = "accumulation-window"


class _Window(list):  # type: ignore[type-arg]
    """Batches that decide when Trainer steps.

    Trainer's test is `counter % args.gradient_accumulation_steps == 0`, on a local variable, and it is the first
    thing in its loop over this list. So the argument is 1 or huge from the moment that a batch is taken until the
    next statement, which tells accelerate the outcome. No other code runs in between.
    """

    trainer: Trainer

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


def _draw(
    trainer: Trainer,
    early: bool,
    counts_on: bool,
    stock: Callable[..., Any],
    /,
    iterator: Any,
    number: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`early` releases ask for too few batches. 4.46 `counts_on` across epochs, so a short window shifts the rest."""
    steps = trainer.args.gradient_accumulation_steps
    batches, count = stock(iterator, steps if early else number, *args, **kwargs)
    if isinstance(batches, list) and len(batches) < steps + counts_on:
        batches = _Window(batches[:])
        batches.trainer = trainer
    if isinstance(batches, list) and batches and (len(batches) < steps or len(batches) > number):
        messages.acted(WINDOW)
    return batches, count


def _start(run: runs.Run) -> None:
    if engine := engines.for_fixes(run.trainer, run.fix_ids):
        engine.start(run)
        early, counts_on = (loaded_in("transformers", Span(fixed=one)) for one in ("4.52.0", "4.47.0"))
        run.intercept(run.trainer, "get_batch_samples", partial(_draw, run.trainer, early, counts_on))


FIX = Fix(
    id=WINDOW,
    severity="wrong-training",
    summary="A short last accumulation window is dropped, or runs on into the next epoch's first step.",
    symptom="When the accumulation steps do not divide an epoch, 4.46-4.51 load batches and never train on them. Up to "
    "5.27.0, a stream that ends in the middle of an accumulation window makes the next step hold too many "
    "batches.",
    remedy="Trainer steps at the end of every accumulation window, short or not.",
    upstream=issue(37777),
    affects=({"transformers": Span("4.46.0", "5.27.1")},),
    bites_if=[["accumulation", "window-cut-short"]],
    hooks=(*runs.subscribe(_start), *cut_window.HOOKS),
    requires=("rounded-steps",),
    changes_numbers=True,
)
