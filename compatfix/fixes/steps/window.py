"""The micro-batches of one optimizer step, and how many targets each holds. Counts stay on their device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

IGNORED = -100


class Targets(NamedTuple):
    """What a loss is a mean over. `class_weights` are those of a weighted cross-entropy."""

    kind: str
    class_weights: Any = None


BATCHES = Targets("batches")
ROWS = Targets("rows")
LABELS = Targets("labels")
SHIFTED = Targets("labels[..., 1:]")
PRESHIFTED = Targets("shift_labels")
_KINDS = (BATCHES, ROWS, LABELS, SHIFTED, PRESHIFTED)


def field(batch: Any, name: str) -> Any:
    """The tensor of that name in a batch or a model's output, or None."""
    value = batch.get(name) if isinstance(batch, Mapping) else None
    return value if isinstance(value, torch.Tensor) else None


def rows_in(batch: Any) -> int | None:
    """How many examples a batch holds, whatever its type; None if that cannot be told."""
    if isinstance(batch, torch.Tensor):
        return batch.shape[0] if batch.dim() else None
    if isinstance(batch, Mapping):
        parts: Any = [batch[name] for name in ("labels", "input_ids") if name in batch] or batch.values()
        return next((rows for rows in map(rows_in, parts) if rows), None)
    if isinstance(batch, (list, tuple)) and batch:
        # Columns all have the same length; anything else is taken as one entry an example.
        lengths = {rows_in(part) if isinstance(part, torch.Tensor) else None for part in batch}
        return lengths.pop() if len(lengths) == 1 and None not in lengths else len(batch)
    return None


class Batch:
    """What is needed of one micro-batch, noted before Trainer or the model can change it."""

    __slots__ = ("labels", "moved", "rows", "shift_labels")

    def __init__(self, batch: Any) -> None:
        self.labels, self.shift_labels = field(batch, "labels"), field(batch, "shift_labels")
        self.rows = rows_in(batch)
        self.moved: Any = None  # the labels once Trainer has put them on the device

    def _scored(self, targets: Targets) -> Any:
        labels = self.shift_labels if targets.kind == PRESHIFTED.kind else self.labels
        if labels is None or labels.is_floating_point() or labels.dim() == 0:
            return None
        return labels[..., 1:] if targets.kind == SHIFTED.kind else labels

    def size(self, targets: Targets) -> Any:
        """The number of targets: an int, a tensor, or None if the batch has none of that kind."""
        if targets is BATCHES or targets is ROWS:
            return 1 if targets is BATCHES else self.rows
        labels = self._scored(targets)
        if labels is None:
            return None
        if targets.class_weights is None:
            return labels.ne(IGNORED).sum()
        labels = labels.to(targets.class_weights.device)
        return (targets.class_weights.float()[labels.clamp(min=0)] * labels.ne(IGNORED)).sum().to(self.labels.device)

    def holds(self, labels: Any) -> bool:
        """Whether these are the batch's own labels, rather than ones that an override made from them."""
        return labels is not None and (labels is self.labels or labels is self.moved)


class Window:
    """The micro-batches that Trainer drew for one step, and the count that it handed out with them.

    With `accelerator`, totals are over all ranks. They are gathered at once and for every kind of target, so
    that all ranks take part in the same collective whatever their data.
    """

    def __init__(self, batches: Sequence[Any], accelerator: Any = None) -> None:
        self.batches = [Batch(batch) for batch in batches]
        self.index = -1
        self.count: Any = None
        self.count_is_stock = False
        self.ranks = accelerator.num_processes if accelerator else 1
        self._accelerator = accelerator
        self._sizes: dict[tuple[str, bool], list[Any] | None] = {}
        self._totals: dict[tuple[str, bool], Any] = {}
        self._recounts: dict[str, Any] = {}
        if accelerator:
            self._totals.update(zip(map(_key, _KINDS), self._gathered(_KINDS)))

    @property
    def batch(self) -> Batch:
        """The micro-batch that is being run."""
        return self.batches[self.index]

    def sizes(self, targets: Targets) -> list[Any] | None:
        """Each micro-batch's number of targets, or None unless all have that kind."""
        key = _key(targets)
        if key not in self._sizes:
            sizes = [batch.size(targets) for batch in self.batches]
            self._sizes[key] = None if any(size is None for size in sizes) else sizes
        return self._sizes[key]

    def total(self, targets: Targets) -> Any:
        """The window's number of targets."""
        key = _key(targets)
        if key not in self._totals:
            self._totals[key] = self._gathered([targets])[0] if self._accelerator else self._own_total(targets)
        return self._totals[key]

    def recount(self, targets: Targets) -> Any:
        """The factor that turns a sum divided by `count` into one divided by the number of these targets."""
        if targets.kind not in self._recounts:
            self._recounts[targets.kind] = self.count / beside(self.count, self.total(targets).clamp(min=1))
        return self._recounts[targets.kind]

    def _own_total(self, targets: Targets) -> Any:
        first, *others = self.sizes(targets) or [0]
        return sum(others, first)

    def _gathered(self, kinds: Sequence[Targets]) -> Any:
        device = self._accelerator.device
        own = [_on(device, self._own_total(targets)) for targets in kinds]
        return self._accelerator.gather(torch.stack(own)).view(self.ranks, -1).sum(0)

    def share(self, mean: Any, targets: Targets) -> Any:
        """What the running micro-batch adds to the window's mean, given its own mean."""
        targets = next(one for one in (targets, ROWS, BATCHES) if self.sizes(one))
        size, total = (self.sizes(targets) or [])[self.index], self.total(targets)
        return weighted(mean, size, total if self.ranks == 1 else total / self.ranks)


def _key(targets: Targets) -> tuple[str, bool]:
    return targets.kind, targets.class_weights is not None


def _on(device: Any, number: Any) -> Any:
    return number.to(device) if isinstance(number, torch.Tensor) else torch.full((), number, device=device)


def weighted(mean: Any, size: Any, total: Any) -> Any:
    """`mean * size / total`. A micro-batch without targets has a NaN for its mean, and gives zero."""
    if not isinstance(size, torch.Tensor):
        return mean / beside(mean, total / size)
    empty = size.logical_not()
    return mean.masked_fill(beside(mean, empty), 0) * beside(mean, size / (total + empty))


def beside(loss: Any, number: Any) -> Any:
    """The number on the loss's device, if it is a tensor."""
    both = isinstance(number, torch.Tensor) and isinstance(loss, torch.Tensor)
    return number.to(loss.device) if both and number.device != loss.device else number
