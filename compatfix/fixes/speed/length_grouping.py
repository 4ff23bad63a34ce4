"""Length grouping reads a dataset one example at a time, although Arrow holds all the lengths.

Without a length column, the sampler formats every example to measure it. With one, from datasets 4.0, the sampler is
given a lazy `Column`, and looks up each of its values in every epoch. Upstream's own code still shuffles and sorts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import wrapt

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.fixes.speed import columns
from compatfix.runs import train_loader
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.stages import Call

_ID = "length-grouping"

_shows_progress: ContextVar[bool] = ContextVar("shows_progress", default=False)


class _WithProgress(wrapt.ObjectProxy):  # type: ignore[type-arg, unused-ignore]
    """Stands for a dataset while the sampler measures it. The dataset is read exactly as often as without it."""

    def __iter__(self) -> Iterator[Any]:
        from tqdm.auto import tqdm

        yield from tqdm(self.__wrapped__, desc="Measuring lengths", unit=" examples", leave=False)


@contextmanager
def _showing_progress(wanted: bool) -> Iterator[None]:
    token = _shows_progress.set(wanted)
    try:
        yield
    finally:
        _shows_progress.reset(token)


def _before_loader(call: train_loader.TrainLoader) -> None:
    arguments = call.trainer.args
    call.run.enter_context(_showing_progress(not arguments.disable_tqdm and arguments.process_index == 0))


def _indices(stock: Callable[..., Any], /, lengths: Any, *args: Any, **kwargs: Any) -> Any:
    if columns.is_a(lengths, "Column"):
        with fail_safe(_ID):
            lengths = columns.numbers(lengths.source, lengths.column_name) or lengths
    return stock(lengths, *args, **kwargs)


def _initialize(stock: Callable[..., None], sampler: object, /, *args: Any, **kwargs: Any) -> None:
    call = Call(_HOOK, args, kwargs)
    dataset = call.argument(1, "dataset")
    if dataset is not None and call.argument(2, "lengths") is None:
        name, lengths = call.argument(3, "model_input_name"), None
        with fail_safe(_ID):
            lengths = columns.lengths(dataset, "input_ids" if name is None else name)
        if lengths:
            call.set_argument(2, "lengths", lengths)
        elif _shows_progress.get():
            call.set_argument(1, "dataset", _WithProgress(dataset))
    stock(sampler, *call.args, **call.kwargs)


def _patch(patcher: Patcher, utilities: ModuleType) -> None:
    patcher.wrap(utilities.LengthGroupedSampler, "__init__", _initialize, ("dataset", "lengths", "model_input_name"))
    patcher.wrap(utilities, "get_length_grouped_indices", _indices, takes=("lengths",))


_HOOK = Hook("transformers.trainer_pt_utils", _patch)

FIX = Fix(
    id=_ID,
    severity="waste",
    summary="Grouping by length reads the dataset one example at a time, and shows no progress.",
    symptom="Training seems to hang before its first step. With a length column and datasets 4.0 or later, it waits "
    "again at the start of every epoch.",
    remedy="The lengths are read from Arrow all at once, and the order stays the same. A dataset with a transform, "
    "or of another class, is read as before, with a progress bar while it is measured.",
    upstream=issue(28069),
    affects=({"transformers": Span("4.38.0")},),
    only_if="you group by length",
    bites_if=[["length-grouping"]],
    hooks=(_HOOK, *train_loader.RUN_HOOKS, *train_loader.BEFORE_RUN.add(_ID, _before_loader, train_loader.HOOK)),
)
