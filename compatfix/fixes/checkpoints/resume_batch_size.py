"""Before 5.2 a resume keeps the checkpoint's batch size but takes the new accumulation steps. From 5.2 it takes the new
batch size, and skips as many batches as if that had always been the size. The checkpoint's `epoch` has the true place.
"""

from __future__ import annotations

import math
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix, issue
from compatfix.core.versions import Span
from compatfix.fixes.checkpoints import place
from compatfix.fixes.guard import deciding
from compatfix.runtime import messages

_ID = "resume-batch-size"


def _take_the_new_size(run: runs.Run, saved: dict[str, Any]) -> None:
    """If that leaves a step with the rows that it had. Otherwise Trainer's way repeats the unbroken run."""
    trainer: Any = run.trainer
    args = trainer.args
    per_step = saved["epoch"] * len(trainer.train_dataset) / saved["global_step"]
    size = per_step / args.gradient_accumulation_steps / args.world_size
    if abs(args.train_batch_size - size) < abs(saved["train_batch_size"] - size):
        trainer._train_batch_size = args.train_batch_size
        messages.acted(_ID, "the resume would have kept the checkpoint's batch size", "it has yours")


def _replanned(run: runs.Run, saved: dict[str, Any], length: int, values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Trainer's plan begins with the epochs and the steps of one, and ends with all steps. It gets what is left."""
    args, step, per_epoch = run.trainer.args, saved["global_step"], values[1]
    epochs = int(saved["epoch"])
    windows = int((saved["epoch"] - epochs) * length + 1e-6) // args.gradient_accumulation_steps
    offset = step - (epochs * per_epoch + windows)
    if not offset:
        return values
    place.go_on_from(run, epochs, windows * args.gradient_accumulation_steps)
    messages.acted(_ID, "with another batch size, the resume would have repeated or skipped rows", "it trains the rest")
    if args.max_steps > 0:
        return (math.ceil((args.max_steps - offset) / per_epoch), *values[1:])
    return (*values[:-1], values[-1] + offset)


def _start(run: runs.Run) -> None:
    from transformers.trainer_utils import has_length

    trainer, saved = run.trainer, place.saved_state(run)
    size = saved.get("train_batch_size")
    if size in (None, trainer.args.train_batch_size) or trainer.args.auto_find_batch_size:
        return

    def get_train_dataloader(stock: Any) -> Any:
        with deciding(_ID):
            if trainer._train_batch_size == size and has_length(trainer.train_dataset):
                _take_the_new_size(run, saved)
        return stock()

    def set_initial_training_values(stock: Any, /, args: Any, dataloader: Any, *more: Any, **kwargs: Any) -> Any:
        values = stock(args, dataloader, *more, **kwargs)
        with deciding(_ID):
            if has_length(dataloader) and math.ceil(len(dataloader) / args.gradient_accumulation_steps) == values[1]:
                return _replanned(run, saved, len(dataloader), values)
        return values

    if trainer._train_batch_size == size:
        run.intercept(trainer, "get_train_dataloader", get_train_dataloader)
    else:
        run.intercept(trainer, "set_initial_training_values", set_initial_training_values)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A resume with another batch size repeats some rows, or never trains them.",
    symptom="At most a warning that per_device_train_batch_size does not match the checkpoint's.",
    remedy="The run trains the rows that were left.",
    upstream=issue(43708),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed", "other-batch-size"]],
    hooks=(*runs.subscribe(_ID, _start), place.HOOK),
    changes_numbers=True,
    only_if="you change the batch size at a resume",
)
