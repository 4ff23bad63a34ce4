"""Takes a few rows through the user's own data loader and collator."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from compatfix.training.check.preserving import keep_loader, preserved, reseed
from compatfix.training.runs.batches import rows_in

IN_THIS_PROCESS = {
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
    "dataloader_drop_last": False,
}


class CannotTell(Exception):
    """The comparison cannot be made. The message says why."""


class _Noting:
    """Stands in for the collator, and keeps the rows that it was first given."""

    def __init__(self, collator: Any) -> None:
        self.collator, self.first_rows = collator, None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("collator"), name)

    def __call__(self, rows: Any) -> Any:
        self.first_rows = self.first_rows or copy.deepcopy(rows)
        return self.collator(rows)


def take(trainer: Any, parts: int, rows: int) -> tuple[Any, list[Any]]:
    """One batch of `parts * rows` rows, and the same rows as `parts` micro-batches."""
    total = parts * rows
    with (
        preserved(trainer, per_device_train_batch_size=total // max(trainer.args.n_gpu, 1), **IN_THIS_PROCESS),
        ExitStack() as stack,
    ):
        reseed(0)
        trainer._train_batch_size = total
        if isinstance(trainer.train_dataset, torch.utils.data.IterableDataset):
            trainer.train_dataset = _copied(trainer.train_dataset, required=True)
        collator = trainer.data_collator = _Noting(_copied(trainer.data_collator))
        loader = trainer.get_train_dataloader()
        keep_loader(stack, loader)
        whole = next(iter(loader), None)
        examples: Any = collator.first_rows
        if whole is None or total not in (len(examples or ()), rows_in(whole)):
            raise CannotTell(f"the data loader did not give a batch of {total} examples.")
        starts = range(0, total, rows)
        # A random collator, such as the one for masked language models, must mask both sides alike.
        if examples and len(examples) == total and _same(whole, collator(copy.deepcopy(examples))):
            return whole, [collator(copy.deepcopy(examples[start : start + rows])) for start in starts]
        return whole, [rows_of(whole, total, slice(start, start + rows)) for start in starts]


def _copied(thing: Any, required: bool = False) -> Any:
    """A copy, so that the position of a stream or the state of a collator's own generator does not move."""
    try:
        return copy.deepcopy(thing)
    except Exception as error:
        if required:
            raise CannotTell(f"the stream cannot be copied, and reading it would use up examples ({error}).") from error
        return thing


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor):
        return bool(torch.equal(one.cpu(), other.cpu()))
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(_same, one, other))
    return one is other or (one == other) is True


def rows_of(batch: Any, total: int, wanted: Any) -> Any:
    """Those of a batch of `total` rows that a slice or an index picks."""
    if isinstance(batch, Mapping):
        return {key: rows_of(value, total, wanted) for key, value in batch.items()}
    if isinstance(batch, torch.Tensor) and batch.dim():
        if batch.shape[0] != total:
            raise CannotTell("the collator is random, and its batches cannot be split into examples.")
        return batch[wanted]
    if isinstance(batch, (list, tuple)) and any(isinstance(part, torch.Tensor) for part in batch):
        return type(batch)(rows_of(part, total, wanted) for part in batch)
    return batch[wanted] if isinstance(batch, list) and len(batch) == total and isinstance(wanted, slice) else batch
