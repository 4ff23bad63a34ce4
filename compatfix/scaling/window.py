"""The micro-batches of one optimizer step, and how many targets each holds. Counts stay on their device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from compatfix.runtime.protocols import Accelerator, Tensor

IGNORED = -100


class Targets(NamedTuple):
    """What a loss is a mean over. `ignored` is its cross-entropy's `ignore_index`."""

    kind: str
    ignored: int = IGNORED


BATCHES = Targets("micro-batches")
ROWS = Targets("rows")
LABELS = Targets("labels")
SHIFTED = Targets("labels[..., 1:]")
PRESHIFTED = Targets("shift_labels")


class Weight(NamedTuple):
    """A micro-batch's part in its window. Where it is `empty` of targets its loss is 0/0, but its gradient zero."""

    value: Tensor | float
    empty: Tensor | bool = False


def field(batch: object, name: str) -> Tensor | None:
    """The tensor of that name in a batch or a model's output, or None."""
    value = batch.get(name) if isinstance(batch, (dict, Mapping)) else None
    return value if isinstance(value, torch.Tensor) else None


def rows_in(batch: Any) -> int | None:
    """How many examples a batch holds, whatever its type; None unless its parts agree on that."""
    if isinstance(batch, torch.Tensor):
        return batch.shape[0] if batch.dim() else None
    if isinstance(batch, (dict, Mapping)):
        # Beside text, images and audio come in patches or chunks, whose number says nothing.
        names = [name for name in ("input_ids", "labels") if name in batch] if "input_ids" in batch else batch
        parts = [batch[name] for name in names]
    elif isinstance(batch, (list, tuple)) and len(batch) > 1 and any(isinstance(one, torch.Tensor) for one in batch):
        parts = list(batch)
    else:
        return len(batch) if isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], Mapping) else None
    lengths = {len(part) if isinstance(part, (list, tuple)) else rows_in(part) for part in parts} - {None, 0}
    return lengths.pop() if len(lengths) == 1 else None


class Batch:
    """One micro-batch as it was drawn. The labels are noted before Trainer or an override can take them out."""

    __slots__ = ("inputs", "labels")

    def __init__(self, inputs: object) -> None:
        self.inputs, self.labels = inputs, field(inputs, "labels")

    @property
    def shift_labels(self) -> Tensor | None:
        """Labels that the collator has shifted already."""
        return field(self.inputs, "shift_labels")

    def scored(self, targets: Targets) -> Tensor | None:
        """The labels that a loss of this kind scores, or None if the batch has none."""
        labels = self.shift_labels if targets.kind == PRESHIFTED.kind else self.labels
        if labels is None or labels.is_floating_point() or labels.dim() == 0:
            return None
        return labels[..., 1:] if targets.kind == SHIFTED.kind else labels

    def size(self, targets: Targets) -> Tensor | int | None:
        """The number of targets, or None if the batch has none of that kind."""
        if targets in (BATCHES, ROWS):
            return 1 if targets == BATCHES else rows_in(self.inputs)
        labels = self.scored(targets)
        return None if labels is None else labels.ne(targets.ignored).sum()

    def sizes_by_replica(self, targets: Targets, replicas: int) -> Tensor | None:
        """The same for each part that DataParallel splits the batch into."""
        if targets in (BATCHES, ROWS):
            rows = rows_in(self.inputs)
            scored = None if rows is None else torch.ones(rows)
        else:
            labels = self.scored(targets)
            scored = None if labels is None else labels.ne(targets.ignored)
        return None if scored is None else torch.stack([part.sum() for part in scored.chunk(replicas)])


class Window:
    """The micro-batches that Trainer drew for one step, and the count that it handed out with them."""

    def __init__(self, batches: Sequence[object], count: Tensor | int | None) -> None:
        self.batches = [Batch(batch) for batch in batches]
        self.index, self.batch = -1, self.batches[-1]  # the micro-batch that is being run
        self.count = count
        self._sizes: dict[Targets, Any] = {}
        self._totals: dict[Targets, Any] = {}
        self._weights: dict[tuple[Targets, float], list[Weight]] = {}

    def advance(self) -> None:
        """Go on to the next micro-batch."""
        self.index = (self.index + 1) % len(self.batches)
        self.batch = self.batches[self.index]

    def sizes(self, targets: Targets) -> Tensor | list[int] | None:
        """Each micro-batch's number of targets; None unless all have that kind."""
        if targets not in self._sizes:
            self._sizes[targets] = None  # if counting fails, it is not tried again
            self._sizes[targets] = self._count(targets)
        return self._sizes[targets]

    def _count(self, targets: Targets) -> Tensor | list[int] | None:
        if targets not in (BATCHES, ROWS):
            labels: list[Tensor] = [batch.scored(targets) for batch in self.batches]
            if all(one is not None and one.shape == labels[0].shape for one in labels):  # the same, in fewer calls
                return torch.stack(labels).ne(targets.ignored).sum(tuple(range(1, labels[0].dim() + 1)))
        sizes = [batch.size(targets) for batch in self.batches]
        if any(size is None for size in sizes):
            return None
        return torch.stack(sizes) if isinstance(sizes[0], torch.Tensor) else sizes

    def has(self, targets: Targets) -> bool:
        """Whether every micro-batch has targets of that kind."""
        return self.sizes(targets) is not None

    def total(self, targets: Targets) -> Tensor | int:
        """The window's number of targets: over all ranks if they were gathered, and otherwise this rank's."""
        if targets not in self._totals:
            sizes: Any = self.sizes(targets)
            self._totals[targets] = sizes.sum() if isinstance(sizes, torch.Tensor) else sum(sizes or ())
        return self._totals[targets]

    def gather(self, accelerator: Accelerator, kinds: Sequence[Targets]) -> None:
        """Total these over all ranks, in one collective. This rank takes part in it even if its counting fails."""
        own = torch.zeros(len(kinds), dtype=torch.long, device=accelerator.device)
        try:
            for place, targets in enumerate(kinds):
                total = self.total(targets) if targets not in self._gathered else 0
                own[place].copy_(total) if isinstance(total, torch.Tensor) else own[place].fill_(total)
        finally:
            totals = accelerator.gather(own).view(-1, len(kinds)).sum(0)
        self._totals.update(pair for pair in zip(kinds, totals) if pair[0] not in self._gathered)
        self._gathered += tuple(kinds)

    _gathered: tuple[Targets, ...] = ()

    def weight(self, targets: Targets, scale: float, ranks: int) -> Weight:
        """The running micro-batch's part of the window's targets, times `scale`. `ranks` share a gathered total."""
        weights = self._weights.get((targets, scale))
        if weights is None:
            weights = self._weights[targets, scale] = self._weigh(targets, scale, ranks)
        return weights[self.index]

    def _weigh(self, targets: Targets, scale: float, ranks: int) -> list[Weight]:
        if not self.has(targets):
            return self._weigh(BATCHES if targets == ROWS else ROWS, scale, ranks)
        sizes, total = self._sizes[targets], self.total(targets)
        scale *= ranks if targets in self._gathered else 1
        if not isinstance(sizes, torch.Tensor):
            return [Weight(size * scale / total) for size in sizes]
        empty = sizes.logical_not()
        weights = sizes.div(on_device_of(sizes, total)).masked_fill_(empty, 0)
        return list(map(Weight, (weights if scale == 1 else weights.mul_(scale)).unbind(), empty.unbind()))

    def recount(self, targets: Targets | None, scale: float) -> Weight:
        """`scale`, times what turns a sum divided by `count` into one divided by the number of these targets."""
        key = (targets or BATCHES, -scale)
        if key not in self._weights:
            count = self.count.reshape(-1)[0] if getattr(self.count, "ndim", 0) else self.count  # type: ignore[union-attr]
            ratio = 1 if targets is None else count / on_device_of(count, self.total(targets).clamp(min=1))  # type: ignore[union-attr]
            empty = count.logical_not() if isinstance(count, torch.Tensor) else count == 0
            self._weights[key] = [Weight(ratio if scale == 1 else ratio * scale, empty)]
        return self._weights[key][0]


def on_device_of(loss: Any, number: Any) -> Any:
    """The number on the loss's device, if both are tensors."""
    try:
        return number if number.device == loss.device else number.to(loss.device)
    except AttributeError:
        return number
