"""Length grouping reads a dataset one example at a time, although Arrow holds all the lengths.

Without a length column, the sampler formats every example to measure it. With one, from datasets 4.0, the sampler is
given a lazy `Column`, and looks up each of its values in every epoch. Upstream's own code still shuffles and sorts.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import wrapt

from compatfix.core import gate
from compatfix.core.calls import SAME_RESULT, Call, Edit
from compatfix.core.fix import TRAINING, Fix, issue
from compatfix.core.versions import Span
from compatfix.fixes.speed import _columns as columns
from compatfix.training import runs
from compatfix.training.runs import train_loader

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
    call.training.enter_context(_showing_progress(not arguments.disable_tqdm and arguments.process_index == 0))


def _as_list(call: Call) -> Edit | None:
    column = call["lengths"]
    lengths = columns.is_a(column, "Column") and columns.numbers(column.source, column.column_name)
    return Edit(SAME_RESULT, arguments={"lengths": lengths}) if lengths else None


def _measure(call: Call) -> Edit | None:
    dataset, name = call["dataset"], call["model_input_name"]
    if dataset is None or call["lengths"] is not None:
        return None
    if lengths := columns.lengths(dataset, "input_ids" if name is None else name):
        return Edit(SAME_RESULT, arguments={"lengths": lengths})
    return Edit(SAME_RESULT, arguments={"dataset": _WithProgress(dataset)}) if _shows_progress.get() else None


_SAMPLER = "transformers.trainer_pt_utils:LengthGroupedSampler.__init__"
_INDICES = "transformers.trainer_pt_utils:get_length_grouped_indices"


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
    hooks=(
        gate.before(_SAMPLER, _measure, (_SAMPLER, *TRAINING), takes=("dataset", "lengths", "model_input_name")),
        gate.before(_INDICES, _as_list, (_INDICES, *TRAINING), takes=("lengths",)),
        runs.HOOK,
        *train_loader.BEFORE_RUN.add(_before_loader, train_loader.HOOK),
    ),
)
