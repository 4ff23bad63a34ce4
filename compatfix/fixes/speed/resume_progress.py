"""To resume on a stream, accelerate silently loads and discards every batch that was trained on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import wrapt

from compatfix.core import messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span
from compatfix.training import runs

_ID = "resume-progress"


class _Counted(wrapt.ObjectProxy):  # type: ignore[type-arg, unused-ignore]
    """torch's iterator over a data loader, which moves a progress bar until that is full."""

    def __init__(self, iterator: Any, bar: Any) -> None:
        super().__init__(iterator)
        self._self_bar = bar

    def __iter__(self) -> _Counted:
        return self

    def __next__(self) -> Any:
        batch, bar = next(self.__wrapped__), self._self_bar
        bar.update()  # a closed bar ignores this
        if bar.n >= bar.total:
            bar.close()
        return batch


def _follow(run: runs.Run, loader: Any) -> None:
    from tqdm.auto import tqdm

    # A loader that dispatches its batches reads one for each rank, unless it splits them.
    total = loader.skip_batches * (1 if getattr(loader, "split_batches", True) else run.trainer.args.world_size)

    def counted(stock: Callable[[], Any], /) -> _Counted:
        bar = tqdm(total=total, desc="Skipping to the checkpoint", unit=" batches", leave=False)
        return _Counted(stock(), run.enter_context(bar))

    run.intercept(vars(loader).get("base_dataloader", loader), "_get_iterator", counted)


def _start(run: runs.Run) -> None:
    def skip_first_batches(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loader = stock(*args, **kwargs)
        if getattr(loader, "skip_batches", 0):  # a dataset with a length skips indices, which takes no time
            _follow(run, loader)
            messages.helped(_ID, SAME_RESULT)
        return loader

    arguments = run.trainer.args
    if run.resumed_from and not arguments.disable_tqdm and arguments.process_index == 0:
        run.intercept(sys.modules["transformers.trainer"], "skip_first_batches", skip_first_batches)


FIX = Fix(
    id=_ID,
    severity="waste",
    summary="A resume on a streamed dataset reads all earlier batches again, and shows no progress.",
    symptom="Training seems to hang before its first step.",
    remedy="A progress bar counts the skipped batches, unless disable_tqdm is set.",
    upstream=source("accelerate", "1.16.0", "data_loader.py"),
    affects=({"transformers": Span("4.38.0")},),
    only_if="you resume, and the dataset is an IterableDataset",
    bites_if=[["stream-replayed"]],
    hooks=runs.subscribe(_start),
)
