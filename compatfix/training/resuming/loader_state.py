"""What a pass of a prepared data loader drew at random, so that a resume can draw it again.

A checkpoint has the random state of its own moment. By then the order was drawn, at the start of the pass, and so was
one more batch, since accelerate reads ahead. Both states are noted here. An uninterrupted run draws as it always did.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from compatfix.core import messages
from compatfix.core.fix import TRAINING, Hook
from compatfix.core.patching import Patcher, Shadow
from compatfix.training.resuming import random_state
from compatfix.training.resuming.random_state import State
from compatfix.training.runs import loaders

_WATCHED_READS = 8  # a loader that has drawn nothing by then is left to run
_NOT_SAVED = (
    "your sampler, dataset or collator uses random numbers, and this checkpoint lacks their state (resume-shuffle).\n"
    "  From here on, the order or the random masking may differ from an uninterrupted run's.\n"
    "  Checkpoints that are saved with compatfix, as this run's are, resume exactly."
)
Saved = dict[str, Any]


@dataclass(eq=False)
class _Pass:
    reader: weakref.ref[Any]  # the loader, or its copy that skips batches
    epoch: int
    batches: int
    generators: list[Any]
    start: State
    ahead: State | None = None  # before the latest read
    is_open: bool = True
    has_ended: bool = False
    lacks_state: bool = False  # it resumes an epoch whose random state was not saved


@dataclass
class _Loader:
    passes: list[_Pass] = field(default_factory=list)  # several while a callback takes a look at the data
    reads: int = 0
    draws_at_start: bool = False
    draws_for_batches: bool = False
    resumed: tuple[Saved, str] | None = None  # with the id of the fix that asked


_known: weakref.WeakKeyDictionary[Any, _Loader] = weakref.WeakKeyDictionary()
# For each copy that skips batches: its loader, and how many.
copies: weakref.WeakKeyDictionary[Any, tuple[Any, int]] = weakref.WeakKeyDictionary()


def _generators(loader: Any) -> list[Any]:
    """Those that run on from one epoch into the next. A sampler that is told the epoch seeds its own."""
    holders = [loader, *(sampler for sampler in loaders.samplers(loader) if not hasattr(sampler, "set_epoch"))]
    found = (getattr(holder, "generator", None) for holder in holders)
    return [one for one in found if isinstance(one, sys.modules["torch"].Generator)]


def describe(loader: Any) -> Saved:
    """Where the loader is, as data that loads under `weights_only`. Empty if it has not been read."""
    known = _known.get(loader)
    if known is None or not known.passes:
        return {}
    latest = known.passes[-1]
    if latest.has_ended or getattr(latest.reader(), "end_of_dataloader", False):
        states = [generator.get_state() for generator in _generators(loader)]
        return {"epoch": latest.epoch + 1, "generators": states, "between_epochs": latest.has_ended}
    may_draw = known.draws_for_batches or (known.draws_at_start and known.reads == 1)
    return {
        "epoch": latest.epoch,
        "generators": latest.generators,
        "batches": latest.batches,
        "start": latest.start if known.draws_at_start or may_draw else None,
        "ahead": latest.ahead if may_draw else None,
    }


def resume(loader: Any, saved: Saved, fix_id: str) -> None:
    """Go on from what `describe` gave. The random state must be the checkpoint's when the loader is next read."""
    if not saved:
        _known.setdefault(loader, _Loader()).resumed = saved, fix_id
        return
    generators = _generators(loader)
    if len(generators) == len(saved["generators"]):
        for generator, state in zip(generators, saved["generators"]):
            if not generator.get_state().equal(state.cpu()):
                generator.set_state(state.cpu())
                messages.acted(fix_id)
    if saved.get("batches"):
        _known.setdefault(loader, _Loader()).resumed = saved, fix_id


def _replayed(copy: Any, batches: Iterator[Any], saved: Saved, skipped: int) -> Iterator[Any]:
    """Draw the order again, and the batch that had been read ahead, for which the last two are read once more."""
    skipper = next((sampler for sampler in loaders.samplers(copy) if hasattr(sampler, "skip_batches")), copy)
    first = []
    with random_state.preserved():
        if saved["start"]:
            random_state.restore(saved["start"])
        if saved["ahead"] and saved["batches"] == skipped:
            with Shadow(skipper, "skip_batches", max(skipped - 2, 0)):
                if skipped > 1:
                    next(batches, None)
                random_state.restore(saved["ahead"])
                next(batches, None)
        else:
            first = list(islice(batches, 1))
    while first:
        yield first.pop()
    yield from batches


def _noted(known: _Loader, now: _Pass, batches: Iterator[Any]) -> Iterator[Any]:
    while known.draws_for_batches or known.reads < _WATCHED_READS:
        before = random_state.capture()
        read = list(islice(batches, 1))
        if not read:
            return
        if now.ahead is None:
            known.draws_at_start |= random_state.has_moved(before, but_for_a_seed=True)
        elif not known.draws_for_batches:
            known.draws_for_batches = random_state.has_moved(before)
        if now.lacks_state and (known.draws_at_start or known.draws_for_batches):
            messages.say_once(_NOT_SAVED)
        known.reads, now.batches, now.ahead = known.reads + 1, now.batches + 1, before
        yield read.pop()
    for batch in batches:
        now.batches += 1
        yield batch


def _iterate(stock: Any, reader: Any, /) -> Iterator[Any]:
    loader, skipped = copies.get(reader, (reader, 0))
    known = _known.setdefault(loader, _Loader())
    states = [generator.get_state() for generator in _generators(loader)]
    now = _Pass(weakref.ref(reader), getattr(reader, "iteration", 0), skipped, states, random_state.capture())
    batches = stock(reader)
    now.lacks_state = bool(known.resumed and skipped and not known.resumed[0])
    if known.resumed and skipped and not now.lacks_state:
        saved, fix_id = known.resumed
        batches = _replayed(reader, batches, saved, skipped)
        if saved["start"]:
            now.start, known.draws_at_start = saved["start"], True
            messages.acted(fix_id)
        known.draws_for_batches |= bool(saved["ahead"])
    known.resumed = None
    known.passes[:] = [*(one for one in known.passes if one.is_open), now]
    try:
        yield from _noted(known, now, batches)
        now.has_ended = True
    finally:
        now.is_open = False
        if now in known.passes and len(known.passes) > 1:
            known.passes.remove(now)


def _skipping(stock: Any, /, dataloader: Any, num_batches: int = 0, *args: Any, **kwargs: Any) -> Any:
    copy = stock(dataloader, num_batches, *args, **kwargs)
    if copy is not dataloader and hasattr(copy, "skip_batches"):
        copies[copy] = dataloader, num_batches
    return copy


def _patch(patcher: Patcher, data_loader: Any) -> None:
    for loader_class in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
        patcher.wrap(loader_class, "__iter__", _iterate)
    patcher.wrap(data_loader, "skip_first_batches", _skipping, imported_in=("accelerate", "transformers"))


HOOK = Hook("accelerate.data_loader", _patch, "loader-state", TRAINING)
