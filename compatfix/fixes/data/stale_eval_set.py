"""With persistent workers Trainer keeps its evaluation loader, and uses it again whatever dataset it is given."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import CONTRADICTS, Call
from compatfix.core.fix import Fix, issue
from compatfix.core.protocols import Trainer
from compatfix.core.versions import Span
from compatfix.training.runs import loaders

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


def _eval_dataloader(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, args, kwargs)
    if not (trainer := call.instance).args.dataloader_persistent_workers:
        return call.run()
    dataset = trainer.eval_dataset if (given := call["eval_dataset"]) is None else given
    if isinstance(given, str) and isinstance(trainer.eval_dataset, dict):
        dataset = trainer.eval_dataset.get(given)
    holder, key = _place(trainer, given)
    kept, loader = holder.get(key), call.run()
    if kept is not None and kept in _made_for and _made_for[kept]() is not dataset and _rows(loader) is _rows(kept):
        loaders.release(trainer, loader)
        loaders.release(trainer, holder.pop(key))
        messages.acted(_ID, proof=CONTRADICTS)
        loader = call.run()
    holder, key = _place(trainer, given)
    if holder.get(key) is not None and holder[key] is not kept:
        _made_for[holder[key]] = _reference(dataset)
    return loader


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="Evaluating a second dataset returns the metrics of the first.",
    symptom="No message is printed. evaluate(test_set) reports the validation set's numbers.",
    remedy="The cached loader is used only for the dataset that it was made for.",
    upstream=issue(30527),
    affects=({"transformers": Span("4.39.0")},),
    bites_if=[["persistent-workers", "second-eval-set"]],
    hooks=(gate.around("transformers.trainer:Trainer.get_eval_dataloader", _eval_dataloader, takes=("eval_dataset",)),),
    only_if="dataloader_persistent_workers is on",
)
