"""The data loader of a run, which may come from a subclass of Trainer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core.calls import Call
from compatfix.core.gate import Stages
from compatfix.training import runs


class TrainLoader(Call):
    """The result is the run's data loader. What a stage enters in `training` lasts until the training loop ends."""

    def __init__(
        self, run: runs.Run, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(function, args, kwargs)
        self.training, self.trainer = run, run.trainer

    @property
    def batches(self) -> int | None:
        """Its length; None for a stream."""
        from transformers.trainer_utils import has_length

        return len(self.result) if has_length(self.result) else None


# Before it is made, and then before Trainer plans its steps.
BEFORE_RUN, OF_RUN = Stages[TrainLoader]("before the run's loader"), Stages[TrainLoader]("of the run's loader")


def _start(run: runs.Run) -> None:
    is_first = True  # a later call is a callback's

    def of_run(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_first
        was_first, is_first = is_first, False
        if not was_first:
            return stock(*args, **kwargs)
        BEFORE_RUN.run(HOOK, call := TrainLoader(run, stock, args, kwargs))
        call.result = call.run()
        OF_RUN.run(HOOK, call)
        return call.result

    run.intercept(run.trainer, "get_train_dataloader", of_run)


HOOK = runs.subscribe(_start, "train-loader")[0]  # a fix with a stage here also lists `runs.HOOK`
