"""With persistent workers Trainer keeps its evaluation loader, and uses it again whatever dataset it is given."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runs import loaders
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "stale-eval-set"

# The dataset that each kept loader was made for. The loader itself may hold a copy with fewer columns.
_made_for: weakref.WeakKeyDictionary[Any, Callable[[], Any]] = weakref.WeakKeyDictionary()


def _place(trainer: Trainer, given: Any) -> tuple[dict[str, Any], str]:
    """Where Trainer keeps the loader: by name from 4.42, and before that in one attribute."""
    if "_eval_dataloaders" in vars(trainer):
        return trainer._eval_dataloaders, given if isinstance(given, str) else "eval"
    return vars(trainer), "_eval_dataloader"


def _reference(dataset: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(dataset)
    except TypeError:  # a list
        return lambda: dataset


def _rows(loader: Any) -> Any:
    """The dataset, under accelerate's shard of a stream."""
    rows = loader.dataset
    return rows.dataset if type(rows).__name__ == "IterableDatasetShard" else rows


def _eval_dataloader(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    if not trainer.args.dataloader_persistent_workers:
        return stock(trainer, *args, **kwargs)
    given = args[0] if args else kwargs.get("eval_dataset")
    dataset = trainer.eval_dataset if given is None else given
    if isinstance(given, str) and isinstance(trainer.eval_dataset, dict):
        dataset = trainer.eval_dataset.get(given)
    kept, stale = None, False
    with fail_safe(_ID):
        holder, key = _place(trainer, given)
        kept = holder.get(key)
    loader = stock(trainer, *args, **kwargs)
    with fail_safe(_ID):
        for_another = kept is not None and kept in _made_for and _made_for[kept]() is not dataset
        if stale := for_another and _rows(loader) is _rows(kept):
            loaders.release(trainer, loader)
            loaders.release(trainer, holder.pop(key))
            messages.acted(_ID)
    if stale:
        loader = stock(trainer, *args, **kwargs)
    with fail_safe(_ID):
        holder, key = _place(trainer, given)
        if holder.get(key) is not None and holder[key] is not kept:
            _made_for[holder[key]] = _reference(dataset)
    return loader


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "get_eval_dataloader", _eval_dataloader, takes=("eval_dataset",))


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="Evaluating a second dataset returns the metrics of the first.",
    symptom="No message is printed. evaluate(test_set) reports the validation set's numbers.",
    remedy="The cached loader is used only for the dataset that it was made for.",
    upstream=issue(30527),
    affects=({"transformers": Span("4.39.0")},),
    bites_if=[["persistent-workers", "second-eval-set"]],
    hooks=(Hook("transformers.trainer", _patch),),
    only_if="dataloader_persistent_workers is on",
)
