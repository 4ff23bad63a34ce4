"""Data workers and ranks each yield rows of their own. A small set that comes round again is healthy."""

from __future__ import annotations

from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning, for whole batches that are the same."""
    return _on_ranks(seen) or _from_workers(seen)


def _on_ranks(seen: Seen) -> str | None:
    own, *others = [one["batches"] for one in seen.ranks] or [[]]
    if seen.loop.engine in (None, "tensor parallelism") or "" in own or len(set(own)) < 2 or own not in others:
        return None
    return (
        f"{len(own)} of {len(own)} batches are the same on different ranks, so more ranks train on no more data. The "
        "data loader is not sharded. Use the one that `accelerator.prepare(loader)` returns; in a Trainer, return that "
        "from `get_train_dataloader`."
    )


def _from_workers(seen: Seen) -> str | None:
    """Workers take turns, so each batch then comes once from every worker."""
    loader = getattr(seen.loop.loader, "base_dataloader", seen.loop.loader)
    workers, batches = getattr(loader, "num_workers", 0), seen.batches
    dataset = getattr(loader, "dataset", None)
    streams = any(parent.__name__ == "IterableDataset" for parent in type(dataset).__mro__)
    first = batches[:workers]
    if not streams or len(first) < 2 or "" in first or len(set(first)) > 1 or batches[workers:][:1] == first[:1]:
        return None
    return (
        f"the first {len(first)} batches are the same, so each row is trained on {workers} times in a pass. Every "
        "data worker reads the whole stream. Split it by `torch.utils.data.get_worker_info()` in `__iter__`, or use "
        "one worker."
    )
