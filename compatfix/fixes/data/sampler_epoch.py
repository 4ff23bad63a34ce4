"""accelerate wraps a batch sampler to shard it or to skip batches, and `set_epoch` stops at the wrapper."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import guard, messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import TRAINING, Fix, Hook
from compatfix.core.patching import Patcher, Proxy
from compatfix.core.versions import Span
from compatfix.training.runs import loaders

_ID = "sampler-epoch"

_NAMES = ("epoch", "_epoch", "current_epoch")

# By the id of a sampler, which may not be hashable: the epoch that it showed after it was last told from here.
_left_at: dict[int, Any] = {}
# For a sampler that shows its epoch under none of those names: what its `set_epoch` was last given, by anyone.
_given: dict[int, Any] = {}


def _epoch_of(sampler: Any) -> Any:
    return next((getattr(sampler, name) for name in _NAMES if hasattr(sampler, name)), _given.get(id(sampler), 0))


def _noting(stock: Any, sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(sampler) in _given:
        _given[id(sampler)] = next(iter((*args, *kwargs.values())), None)
    return stock(sampler, *args, **kwargs)


def _listen(patcher: Patcher, loader: Any) -> None:
    """Note the calls of `set_epoch` on the samplers whose state does not show them."""
    for sampler in _theirs(loaders.samplers(loader)):
        if id(sampler) not in _given and not any(hasattr(sampler, name) for name in _NAMES):
            weakref.finalize(sampler, _given.pop, id(sampler), None)
            _given[id(sampler)] = 0
            if not isinstance(type(sampler).set_epoch, Proxy):
                patcher.wrap(type(sampler), "set_epoch", _noting)


def _theirs(samplers: list[Any]) -> list[Any]:
    return [
        sampler
        for sampler in samplers
        if hasattr(sampler, "set_epoch") and not type(sampler).__module__.startswith("accelerate.")
    ]


def _untold(loader: Any, epoch: int) -> list[Any]:
    """The samplers whose epoch nobody else moves: not accelerate, not the user, and not they themselves."""
    inside = loaders.samplers(loader)
    if epoch == 0 and any(type(sampler).__name__ == "SkipBatchSampler" for sampler in inside):
        return []  # the copy that skips batches begins at 0, whichever epoch it is for
    return [sampler for sampler in _theirs(inside) if (_epoch_of(sampler) or 0) == _left_at.get(id(sampler), 0)]


def _tell(samplers: list[Any], epoch: int) -> None:
    for sampler in samplers:
        before = _epoch_of(sampler) or 0
        if before != _left_at.get(id(sampler), 0):  # the batch sampler around it has just told it
            continue
        with guard.users_code():
            sampler.set_epoch(epoch)
        if id(sampler) not in _left_at:
            weakref.finalize(sampler, _left_at.pop, id(sampler), None)
        _left_at[id(sampler)] = _epoch_of(sampler) or 0
        if _left_at[id(sampler)] != before:
            messages.acted(_ID, proof=CONTRADICTS)


def _patch(patcher: Patcher, data_loader: ModuleType) -> None:
    def init(stock: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        stock(loader, *args, **kwargs)
        _listen(patcher, loader)

    def set_epoch(stock: Callable[..., None], loader: Any, /, epoch: int) -> None:
        stock(loader, epoch)
        _tell(_untold(loader, epoch), epoch)

    for loader_class in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
        patcher.wrap(loader_class, "__init__", init)
        patcher.wrap(loader_class, "set_epoch", set_epoch, takes=("epoch",))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="On several ranks, set_epoch is never called on a custom batch sampler.",
    symptom="No message is printed. Every epoch repeats the batches of the first.",
    remedy="set_epoch reaches the samplers inside accelerate's wrappers, unless your code sets their epoch.",
    upstream="https://github.com/huggingface/accelerate/issues/3246",
    affects=({"accelerate": Span("0.24.0")},),
    bites_if=[["several-ranks", "several-epochs", "own-sampler"]],
    hooks=(Hook("accelerate.data_loader", _patch, when=TRAINING),),
    changes_numbers=True,
    only_if="your own sampler or batch sampler shuffles by set_epoch",
)
