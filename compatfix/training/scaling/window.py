"""The micro-batches of one optimizer step, and how many targets each holds.

A number of targets is an int or a tensor that stays on its device. The arithmetic here is the same for both.

Examples are counted only where a batch's tensors agree on their number. Otherwise micro-batches get equal weights.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from compatfix.core.protocols import Tensor
from compatfix.training.runs.batches import IGNORED, field, on_device_of, rows_in


class Targets(NamedTuple):
    """What a loss is a mean over. `ignored` is its cross-entropy's `ignore_index`."""

    kind: str
    ignored: int = IGNORED


BATCHES, ROWS = Targets("micro-batches"), Targets("rows")
LABELS, SHIFTED, PRESHIFTED = Targets("labels"), Targets("labels[..., 1:]"), Targets("shift_labels")


class Weight(NamedTuple):
    """A micro-batch's part in its window. Where it is `empty` of targets its loss is 0/0, but its gradient zero."""

    value: Any
    empty: Any = False


class Batch:
    """One micro-batch as it was drawn. The labels are noted before Trainer or an override can take them out."""

    def __init__(self, inputs: object) -> None:
        self.inputs, self.labels, self.shift_labels = inputs, field(inputs, "labels"), field(inputs, "shift_labels")

    def scored(self, targets: Targets) -> Tensor | None:
        """Which labels a loss of this kind scores, as a mask; None if the batch has no such labels."""
        labels = self.shift_labels if targets.kind == PRESHIFTED.kind else self.labels
        if labels is None or labels.is_floating_point() or labels.dim() == 0:
            return None
        return (labels[..., 1:] if targets.kind == SHIFTED.kind else labels).ne(targets.ignored)

    def size(self, targets: Targets) -> Any:
        """The number of targets, or None if the batch has none of that kind."""
        if targets in (BATCHES, ROWS):
            return 1 if targets == BATCHES else rows_in(self.inputs)
        scored = self.scored(targets)
        return None if scored is None else scored.sum()


class Window:
    """The micro-batches that Trainer drew for one step, and the count that it handed out with them."""

    def __init__(self, batches: Sequence[object], count: Any = None) -> None:
        self.batches, self.count = [Batch(batch) for batch in batches], count
        self.index, self.batch = -1, self.batches[-1]  # the micro-batch that is being run
        self._sizes: dict[Targets, Any] = {}
        self._totals: dict[Targets, Any] = {}
        self._gathered: set[Targets] = set()

    def advance(self, inputs: object) -> None:
        """Go on to the next micro-batch."""
        self.index = (self.index + 1) % len(self.batches)
        self.batch = self.batches[self.index]

    def sizes(self, targets: Targets) -> list[Any] | None:
        """Each micro-batch's number of targets; None unless all have that kind."""
        if targets not in self._sizes:
            self._sizes[targets] = None  # if counting fails, it is not tried again
            sizes = [batch.size(targets) for batch in self.batches]
            self._sizes[targets] = None if any(size is None for size in sizes) else sizes
        return self._sizes[targets]  # type: ignore[no-any-return]

    def total(self, targets: Targets) -> Any:
        """The window's number of targets: over all ranks if they were gathered, and otherwise this rank's."""
        if targets not in self._totals:
            self._totals[targets] = sum(self.sizes(targets) or ())
        return self._totals[targets]

    def gather(self, kinds: Sequence[Targets], add_up: Callable[[list[Any]], Sequence[Any]]) -> None:
        """Total these over all ranks, in one call of `add_up`. This rank takes part even if its counting fails."""
        kinds = [one for one in dict.fromkeys(kinds) if one not in self._gathered]
        own: list[Any] = [0] * len(kinds)
        try:
            own = [self.total(kind) for kind in kinds]
        finally:
            self._totals.update(zip(kinds, add_up(own) if kinds else ()))
            self._gathered.update(kinds)

    def weight(self, targets: Targets, ranks: int = 1) -> Weight:
        """The running micro-batch's part of the window's targets. A gradient is averaged over the `ranks`."""
        sizes = self.sizes(targets)
        if sizes is None:
            return self.weight(BATCHES if targets == ROWS else ROWS, ranks)
        size, total = sizes[self.index], self.total(targets)
        part = size / on_device_of(size, total + (total == 0))
        return Weight(part * ranks if targets in self._gathered else part, size == 0)

    def recount(self, targets: Targets | None) -> Weight:
        """What turns a sum that is divided by `count` into one that is divided by the number of these targets."""
        count = self.count.reshape(-1)[0] if getattr(self.count, "ndim", 0) else self.count  # one for each GPU
        if targets is None or self.sizes(targets) is None:
            return Weight(1, count == 0)
        total = self.total(targets)
        return Weight(count / on_device_of(count, total + (total == 0)), count == 0)
