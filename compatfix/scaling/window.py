"""The micro-batches of one optimizer step, and how many targets each holds. Counts stay on their device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch

IGNORED = -100
_Key = tuple[str, bool, int]


class Targets(NamedTuple):
    """What a loss is a mean over. `class_weights` and `ignored` are those of its cross-entropy."""

    kind: str
    class_weights: Any = None
    ignored: int = IGNORED


BATCHES = Targets("batches")
ROWS = Targets("rows")
LABELS = Targets("labels")
SHIFTED = Targets("labels[..., 1:]")
PRESHIFTED = Targets("shift_labels")
_KINDS = (BATCHES, ROWS, LABELS, SHIFTED, PRESHIFTED)


class Share(NamedTuple):
    """What a micro-batch adds to a step. Where it is `empty` of targets its loss is 0/0, but its gradient zero."""

    loss: Any
    empty: Any = False
    in_place: bool = False  # `empty` is a scalar beside a loss that no other code keeps, so it needs no copy

    def logged(self) -> Any:
        """What it adds to the logged loss."""
        loss = self.loss.detach()
        if self.in_place:
            return loss.masked_fill_(self.empty, 0)
        if isinstance(self.empty, torch.Tensor):
            return loss.masked_fill(beside(loss, self.empty.reshape(()) if self.empty.dim() else self.empty), 0)
        return torch.zeros_like(loss) if self.empty else loss


def field(batch: Any, name: str) -> Any:
    """The tensor of that name in a batch or a model's output, or None."""
    value = batch.get(name) if type(batch) is dict or isinstance(batch, Mapping) else None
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
    """What is needed of one micro-batch. The labels are noted before Trainer or an override can take them out."""

    moved: Any = None  # the labels once Trainer has put them on the device

    def __init__(self, batch: Any) -> None:
        self._batch, self.labels = batch, field(batch, "labels")

    @property
    def shift_labels(self) -> Any:
        """Labels that the collator has shifted already."""
        return field(self._batch, "shift_labels")

    def scored(self, targets: Targets) -> Any:
        """The labels that a loss of this kind scores, or None if the batch has none."""
        labels = self.shift_labels if targets.kind == PRESHIFTED.kind else self.labels
        if labels is None or labels.is_floating_point() or labels.dim() == 0:
            return None
        return labels[..., 1:] if targets.kind == SHIFTED.kind else labels

    def size(self, targets: Targets) -> Any:
        """The number of targets: an int, a tensor, or None if the batch has none of that kind."""
        if targets is BATCHES or targets is ROWS:
            return 1 if targets is BATCHES else rows_in(self._batch)
        labels = self.scored(targets)
        if labels is None:
            return None
        scored = labels.ne(targets.ignored)
        if targets.class_weights is None:
            return scored.sum()
        return (beside(labels, targets.class_weights).float()[(labels * scored).long()] * scored).sum()

    def is_viewed_by(self, target: Any) -> bool:
        """Whether a loss's target is this batch's labels, whole and not a copy."""
        return any(
            own is not None and own.numel() == target.numel() and own.data_ptr() == target.data_ptr()
            for own in (self.labels, self.moved)
        )


class Window:
    """The micro-batches that Trainer drew for one step, and the count that it handed out with them.

    With `accelerator`, totals are over all ranks. They are gathered at once and for every kind of target, so
    that all ranks take part in the same collective whatever their data.
    """

    def __init__(self, batches: Sequence[Any], accelerator: Any = None) -> None:
        self.batches = [Batch(batch) for batch in batches]
        self.index, self.batch = -1, self.batches[-1]  # the micro-batch that is being run
        self.count: Any = None
        self.count_is_stock = False
        self.counts: Targets | None = None  # what `count` is known to be the number of
        self.ranks = accelerator.num_processes if accelerator else 1
        self._accelerator = accelerator
        self._sizes: dict[_Key, Any] = {}
        self._unit: Targets | None = None
        self._shares: dict[Any, list[tuple[Any, Any]]] = {}  # by the loss's device
        self._totals: dict[_Key, Any] = {}
        self._recounts: dict[str, Any] = {}
        if accelerator:
            self._totals.update(zip(map(_key, _KINDS), self._gathered(_KINDS)))

    def advance(self) -> None:
        """Go on to the next micro-batch."""
        self.index = (self.index + 1) % len(self.batches)
        self.batch = self.batches[self.index]

    def sizes(self, targets: Targets) -> Any:
        """Each micro-batch's number of targets, as a list of ints or one tensor; None unless all have that kind."""
        key = _key(targets)
        if key not in self._sizes:
            self._sizes[key] = self._count(targets)
        return self._sizes[key]

    def has(self, targets: Targets) -> bool:
        """Whether every micro-batch has targets of that kind."""
        return self.sizes(targets) is not None

    def _count(self, targets: Targets) -> Any:
        if targets is not ROWS and targets is not BATCHES and targets.class_weights is None:
            labels = [batch.scored(targets) for batch in self.batches]
            if all(one is not None and one.shape == labels[0].shape for one in labels):  # the same, in fewer calls
                return torch.stack(labels).ne(targets.ignored).sum(tuple(range(1, labels[0].dim() + 1)))
        sizes = [batch.size(targets) for batch in self.batches]
        if any(size is None for size in sizes):
            return None
        return torch.stack(sizes) if isinstance(sizes[0], torch.Tensor) else sizes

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
        sizes = self.sizes(targets)
        return sizes.sum() if isinstance(sizes, torch.Tensor) else sum(sizes or ())

    def _gathered(self, kinds: Sequence[Targets]) -> Any:
        device = self._accelerator.device
        own = [_on(device, self._own_total(targets)) for targets in kinds]
        return self._accelerator.gather(torch.stack(own)).view(self.ranks, -1).sum(0)

    def share(self, mean: Any, targets: Targets) -> Share:
        """What the running micro-batch adds to the window's mean, given its own mean.

        The first to ask decides the kind of target for all, so that the weights add up to one.
        """
        shares = self._shares.get(mean.device)
        if shares is None:
            self._unit = self._unit or (targets if self.has(targets) else ROWS if self.has(ROWS) else BATCHES)
            shares = self._shares[mean.device] = self._weigh(self._unit, mean)
        weight, empty = shares[self.index]
        return Share(mean * weight, empty, empty is not False)

    def _weigh(self, targets: Targets, mean: Any) -> list[tuple[Any, Any]]:
        sizes, total = beside(mean, self.sizes(targets)), beside(mean, self.total(targets))
        total = total if self.ranks == 1 else total / self.ranks
        if not isinstance(sizes, torch.Tensor):
            return [(size / total, False) for size in sizes]
        empty = sizes.logical_not()
        return list(zip(sizes.div(total).masked_fill_(empty, 0).unbind(), empty.unbind()))

    @cached_property
    def has_no_count(self) -> Any:
        """Whether the count that was handed out is zero."""
        return self.count.logical_not() if isinstance(self.count, torch.Tensor) else self.count == 0


def _key(targets: Targets) -> _Key:
    return targets.kind, targets.class_weights is not None, targets.ignored


def _on(device: Any, number: Any) -> Any:
    return number.to(device) if isinstance(number, torch.Tensor) else torch.full((), number, device=device)


def beside(loss: Any, number: Any) -> Any:
    """The number on the loss's device, if both are tensors."""
    try:
        return number if number.device == loss.device else number.to(loss.device)
    except AttributeError:
        return number
