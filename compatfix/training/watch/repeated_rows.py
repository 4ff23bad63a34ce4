"""Data workers and ranks each yield rows of their own. A small set that comes round again is healthy."""

from __future__ import annotations

from compatfix.training.watch.seen import Breach, Seen, need


def breach(seen: Seen) -> Breach | None:
    """The warning, for whole batches that are the same."""
    need(seen.batches, "it needs the data loader of a real run")
    need(any(seen.batches), "the batches are not tables of tensors")
    need(len(seen.ranks) > 1 or _workers(seen) > 1, "one process reads the data")
    return _on_ranks(seen) or _from_workers(seen)


def _on_ranks(seen: Seen) -> Breach | None:
    own, *others = [rank["batches"] for rank in seen.ranks] or [[]]
    if seen.loop.engine in (None, "tensor parallelism") or "" in own or len(set(own)) < 2 or own not in others:
        return None
    return Breach(
        f"the first {len(own)} batches are the same on different ranks, as the data loader is not sharded",
        "More ranks train on no more data",
        "Use what `accelerator.prepare(loader)` returns; in a Trainer, return that from `get_train_dataloader`",
    )


def _workers(seen: Seen) -> int:
    return getattr(_loader(seen), "num_workers", 0)


def _loader(seen: Seen) -> object:
    return getattr(seen.loop.loader, "base_dataloader", seen.loop.loader)


def _from_workers(seen: Seen) -> Breach | None:
    """Workers take turns, so each batch then comes once from every worker."""
    workers, batches, dataset = _workers(seen), seen.batches, getattr(_loader(seen), "dataset", None)
    streams = any(parent.__name__ == "IterableDataset" for parent in type(dataset).__mro__)
    first = batches[:workers]
    if not streams or len(first) < 2 or "" in first or len(set(first)) > 1 or batches[workers:][:1] == first[:1]:
        return None
    return Breach(
        f"the first {len(first)} batches are the same, as every data worker reads the whole stream",
        f"Each example is trained on {workers} times in an epoch",
        "Split the stream by `torch.utils.data.get_worker_info()` in `__iter__`, or use one worker",
    )
