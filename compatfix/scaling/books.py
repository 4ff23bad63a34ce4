"""The state of one training run or one evaluation batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from compatfix.core.versions import Span, loaded_in
from compatfix.runtime import functions, messages
from compatfix.scaling import ACCUMULATION, TOKEN_COUNT
from compatfix.scaling.ownership import Ownership
from compatfix.scaling.reading import Reader, Reading
from compatfix.scaling.running import RunningWindow
from compatfix.scaling.window import LABELS, PRESHIFTED, SHIFTED, Batch, Window, field

# By the trainer's id, and only while it runs: nothing is stored on a trainer, which may be pickled.
OPEN: dict[int, Books] = {}


class Books:
    """What is known of the trainer, its current window and its latest loss."""

    def __init__(self, trainer: Any, parts: frozenset[str], training: bool) -> None:
        self.trainer, self.parts, self.training = trainer, parts, training
        self.reader = Reader(trainer.model)
        self.owner = Ownership(trainer, self.reader.model)
        averaged = getattr(trainer.args, "average_tokens_across_devices", False)
        self.ranks: int = trainer.accelerator.num_processes if averaged else 1
        self.window: Window | None = None
        self.running: RunningWindow | None = None
        self.step: Any = None  # the Step of a training run
        self.stock_count: Any = None
        self.reading: Reading | None = None
        self.old_style = False  # set while an override from before 4.46 runs
        self._counts_differ: Any = False
        self.moves_labels = trainer.args.device != torch.device("cpu")
        self._only_moves = functions.is_upstream(trainer._prepare_inputs)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Make these the trainer's books. An evaluation in the middle of a run has its own."""
        key = id(self.trainer)
        outer, OPEN[key] = OPEN.get(key), self
        try:
            yield
        finally:
            if outer is None:
                del OPEN[key]
            else:
                OPEN[key] = outer

    def open_window(self, batches: Any, count: Any) -> Any:
        """Note the batches of a step. Returns the count to hand out with them."""
        self.window = None
        if not batches or (count is None and not self.training):
            return count
        window = self.window = Window(batches[:], self.trainer.accelerator if self.ranks > 1 else None)
        window.count, window.count_is_stock = count, count is self.stock_count
        labels = window.batches[0].labels
        if not window.count_is_stock or labels is None:
            return count
        # 4.46.2, 4.47.0 and 4.48.0 count nothing for a compute_loss_func unless the model takes a count too.
        withheld = count is None and self.owner.has_loss_func and ACCUMULATION in self.parts
        shifts = self.owner.shifts if TOKEN_COUNT in self.parts else None
        if (
            labels.dim() == 1
            and shifts is None
            and TOKEN_COUNT in self.parts
            and loaded_in("transformers", _SHIFTS_ALL)
        ):
            shifts = False  # one label a row: there is nothing to shift
        if withheld or (count is not None and shifts is not None):
            targets = LABELS if not shifts else PRESHIFTED if window.has(PRESHIFTED) else SHIFTED
            if window.has(targets):
                window.count, window.counts = window.total(targets), targets
        elif getattr(self.trainer, "_loss_shifts_labels", False) and window.batches[0].shift_labels is None:
            window.counts = SHIFTED  # from 5.10, so it need not be counted again
        return window.count

    def batch_with(self, labels: Any) -> Batch | None:
        """The running micro-batch, if these are its own labels rather than ones that an override made from them."""
        window = self.running or self.window
        if window is None or labels is None:
            return None
        return window.batch if labels is window.batch.labels or labels is window.batch.moved else None

    def note_moved(self, drawn: Any, prepared: Any) -> None:
        """Trainer made `prepared` of the inputs `drawn`. Unless a subclass had a hand in it, it only moved them."""
        window, labels = self.running or self.window, field(prepared, "labels")
        if window is None or labels is None or labels is window.batch.labels:
            return
        batch = self.batch_with(field(drawn, "labels"))
        if batch and (self._only_moves or labels.device != batch.labels.device):
            batch.moved = labels

    def multiplier(self, count: Any) -> int:
        """What upstream's `compute_loss` multiplies by, to undo the averaging of gradients over the ranks."""
        accepts = self.trainer.model_accepts_loss_kwargs
        if loaded_in("transformers", Span(fixed="4.49.0")):
            return self.ranks if accepts else 1
        return self.ranks if count is not None and (accepts or self.owner.has_loss_func) else 1

    def note_user_count(self) -> None:
        """A loss that the user wrote was divided by the stock count. Note whether shifting would change that count."""
        window = self.window
        if TOKEN_COUNT not in self.parts or self.owner.shifts is not None or self._counts_differ is None:
            return
        if window is None or window.index > 0 or window.count is None or not window.count_is_stock:
            return
        if window.has(LABELS) and window.batch.labels.dim() > 1 and window.batch.shift_labels is None:
            self._counts_differ = (window.total(LABELS) != window.total(SHIFTED)) | self._counts_differ

    def report_counts(self) -> None:
        """Warn if it would. Called when Trainer logs, so it has just waited for the device anyway."""
        if self._counts_differ:
            self._counts_differ = None
            messages.say_once(
                f"{self.owner.name} is your own, so compatfix cannot tell whether it scores labels or "
                "labels[..., 1:], and leaves num_items_in_batch as released. The two counts differ on your data. "
                "Set `trainer.loss_shifts_labels = True` if the loss predicts the next token, or False if not."
            )


_SHIFTS_ALL = Span("4.46.0", "4.46.2")
