"""The one wrapper of `Trainer.get_train_dataloader`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from compatfix import runs
from compatfix.core.record import Hook
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer
from compatfix.runtime.stages import Call, Stages


@dataclass(eq=False)
class TrainLoader(Call):
    """A data loader that was just made. What a stage enters in `run` lasts until the training loop ends."""

    trainer: Trainer
    loader: Any
    run: runs.Run

    @property
    def batches(self) -> int | None:
        """Its length; None for a stream."""
        from transformers.trainer_utils import has_length

        return len(self.loader) if has_length(self.loader) else None


# For each loader that upstream's method makes.
MADE: Stages[TrainLoader] = Stages("data-seed")
# For the loader of a run, which may come from a subclass: before it is made, and then before Trainer plans its steps.
BEFORE_RUN: Stages[TrainLoader] = Stages("resume-batch-size", "length-grouping")
OF_RUN: Stages[TrainLoader] = Stages("rounded-steps", ("resume-position", "resume-stream", "resume-batch-size"))


def _made(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    loader = stock(trainer, *args, **kwargs)
    MADE.run(TrainLoader(HOOK, args, kwargs, trainer, loader, runs.Run(trainer, ())))
    return loader


def _start(run: runs.Run) -> None:
    is_first = True  # a later call is a callback's

    def of_run(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        was_first, is_first = is_first, False
        if not was_first:
            return stock(*args, **kwargs)
        BEFORE_RUN.run(call := TrainLoader(HOOK, args, kwargs, run.trainer, None, run))
        call.loader = stock(*args, **kwargs)
        OF_RUN.run(call)
        return call.loader

    run.intercept(run.trainer, "get_train_dataloader", of_run)


def _patch(patcher: Patcher, trainer_module: ModuleType) -> None:
    patcher.wrap(trainer_module.Trainer, "get_train_dataloader", _made)


HOOK = Hook("transformers.trainer", _patch)
RUN_HOOKS = runs.subscribe((), _start)  # for a fix with a stage in BEFORE_RUN or OF_RUN
