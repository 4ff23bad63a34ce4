"""Trainer takes a stream for one endless epoch, and skips every batch of the run from its start. A finite one ends
before that. The checkpoint's `epoch` has the place: the passes, plus the batches as a share of the whole run's.
"""

from __future__ import annotations

import math
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix, source
from compatfix.core.versions import Span
from compatfix.fixes.checkpoints import place
from compatfix.fixes.guard import deciding
from compatfix.runtime import messages

_ID = "resume-stream"


def _go_on(run: runs.Run, saved: dict[str, Any]) -> None:
    steps, passes = run.trainer.args.gradient_accumulation_steps, math.ceil(saved["epoch"]) - 1
    batches = (saved["epoch"] - passes) * saved["max_steps"] * steps
    # The epoch of a run whose data had a length means something else.
    if saved["num_train_epochs"] < 2**62 or abs(batches - round(batches)) > 1e-3:
        return
    if (passes, round(batches)) != (0, saved["global_step"] * steps):
        place.go_on_from(run, passes, round(batches))
        messages.acted(_ID)
    _allow_an_empty_rest(run, saved["global_step"])


def _allow_an_empty_rest(run: runs.Run, step: int) -> None:
    """The checkpoint may be from the end of a pass. Trainer would stop there, or never load the random state."""
    trainer, first = run.trainer, True

    def on_epoch_end(stock: Any, /, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        nonlocal first
        was_empty, first = first and state.global_step == step < state.max_steps, False
        if was_empty:
            if control.should_training_stop:
                messages.acted(_ID)
            control.should_training_stop = False
            trainer._load_rng_state(run.resumed_from)
        was_told = was_empty and args.save_strategy == "epoch"  # that is what wrote the checkpoint
        return control if was_told else stock(args, state, control, **kwargs)

    def on_step_begin(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal first
        first = False
        return stock(*args, **kwargs)

    run.intercept(trainer.callback_handler, "on_step_begin", on_step_begin)
    run.intercept(trainer.callback_handler, "on_epoch_end", on_epoch_end)


def _start(run: runs.Run) -> None:
    from transformers.trainer_utils import has_length

    waiting = bool(run.resumed_from)

    def get_train_dataloader(stock: Any) -> Any:
        nonlocal waiting
        loader, is_trainers, waiting = stock(), waiting, False
        with deciding(_ID):
            if is_trainers and not has_length(loader) and (saved := place.saved_state(run)):
                _go_on(run, saved)
        return loader

    if waiting:
        run.intercept(run.trainer, "get_train_dataloader", get_train_dataloader)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A resume past a stream's first pass ends at once, or starts the stream again.",
    symptom='"There seems not to be a single sample in your epoch_iterator", and train() returns before max_steps; '
    "from 4.57 no message, and the run goes on from the first row.",
    errors=["There seems not to be a single sample in your epoch_iterator"],
    remedy="The run goes on from the pass and the batch that the checkpoint recorded.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed", "stream-repeated"]],
    hooks=(*runs.subscribe(_ID, _start), place.HOOK),
    requires=("load-state-order",),
    changes_numbers=True,
    only_if="the data has no length and is read more than once",
)
