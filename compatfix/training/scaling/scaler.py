"""What training and evaluation share: whose loss it is, the release, the observer, and the window with its count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from compatfix.core import guard, versions
from compatfix.core.protocols import Module, Tensor
from compatfix.training import runs
from compatfix.training.runs.engines import Engine
from compatfix.training.scaling import ACCUMULATION, COUNT, PARTS, TOKEN_COUNT, quirks
from compatfix.training.scaling.changes import Changes
from compatfix.training.scaling.observer import Observer, Sighting
from compatfix.training.scaling.owners import Owners
from compatfix.training.scaling.window import LABELS, PRESHIFTED, SHIFTED, Batch, Targets, Window

EVERY_KIND = (LABELS, SHIFTED, PRESHIFTED)


class Scaler:
    """Fixes the losses of one training run, or of one evaluation."""

    def __init__(self, run: runs.Run, engine: Engine) -> None:
        self.trainer, self.parts, self.engine = run.trainer, run.fix_ids, engine
        self.owners, self.quirks = Owners(self.trainer), quirks.of(versions.loaded("transformers"))
        self.observer, self.changes = Observer(self.trainer, self.owners), Changes(run)
        setting = self.quirks.setting(self.trainer, None)
        self.ranks = setting.processes if setting.averages else 1
        self.window: Any = None
        self.count_is_stock = self.failed = self.in_upstreams_step = False
        self.old_signature = False  # set by the fix that calls an override from before 4.46
        self._stock_count = self._spread = None
        # 4.46.2, 4.47.0 and 4.48.0 count nothing for a compute_loss_func unless the model takes a count too.
        withheld = self.quirks.counts_only_for_model and setting.func and not setting.accepts
        self._withheld = withheld and ACCUMULATION in self.parts
        self._miscounted = TOKEN_COUNT in self.parts and (
            self.owners.shifts is not None or self.quirks.always_shifts_count
        )

    def upstream_count(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Note upstream's count, to tell it from one that a subclass makes."""
        result = stock(self.trainer, *args, **kwargs)
        self._stock_count = result[1] if isinstance(result, tuple) else result
        return result

    def upstream_loss(self, stock: Callable[..., Any], /, model: Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Call upstream's `compute_loss`."""
        kwargs.update(zip(("return_outputs", COUNT), args))
        if COUNT in kwargs and self.engine.replicas > 1 and self.owners.loss_func is None:
            is_windows, kwargs[COUNT] = self.is_windows_count(kwargs[COUNT]), self.engine.count_for_model(kwargs[COUNT])
            self._spread = kwargs[COUNT] if is_windows else None
        if self.observer.active:
            return self.observer.upstream_loss(stock, model, inputs, **kwargs)
        return stock(self.trainer, model, inputs, **kwargs)

    def open_window(self, batches: list[Any], count: Any, kinds: Sequence[Targets]) -> None:
        """Count a new window: these kinds of target, and Trainer's count anew where that is wrong for any loss.

        What the ranks exchange depends on no data, so all of them do it alike.
        """
        self.window = window = Window(batches, count)
        self.count_is_stock, batch = count is self._stock_count, window.batches[0]
        replaces = (self._miscounted or self._withheld) and self.engine.replicas == 1
        self.gather([*kinds, *EVERY_KIND * replaces])
        if not replaces or not self.count_is_stock or self.failed or batch.labels is None:
            return
        targets = self.declared_targets(batch) if TOKEN_COUNT in self.parts else None
        if targets is None and (count is None or (self.quirks.always_shifts_count and batch.labels.dim() == 1)):
            targets = LABELS
        if targets and (count is not None or self._withheld) and window.sizes(targets):
            window.count = window.total(targets) // (self.engine.sharing if self.ranks > 1 else 1)
            self.changes.compare(ACCUMULATION if count is None else TOKEN_COUNT, window.count, count)

    def gather(self, kinds: Sequence[Targets]) -> None:
        """Total these targets of the window over the ranks, if the mean is over them."""
        accelerator = self.trainer.accelerator

        def add_up(own: list[Any]) -> Any:
            numbers = torch.stack([torch.as_tensor(one).to(accelerator.device, non_blocking=True) for one in own])
            return accelerator.gather(numbers).view(-1, len(own)).sum(0)

        if self.ranks > 1:
            self.window.gather(kinds, add_up)

    def declared_targets(self, batch: Batch) -> Targets | None:
        """The labels that `loss_shifts_labels` says are scored."""
        if self.owners.shifts is None:
            return None
        return LABELS if not self.owners.shifts else SHIFTED if batch.shift_labels is None else PRESHIFTED

    def is_windows_count(self, count: Any) -> bool:
        """Whether this is the count that was handed out with the window, perhaps spread over replicas."""
        return count is (self.window and self.window.count) or (count is not None and count is self._spread)

    def multiplier(self, sighting: Sighting | None) -> int:
        """What upstream's `compute_loss` has multiplied this loss by, according to the table of quirks."""
        if sighting is None or not sighting.through_trainer:
            return 1
        return self.quirks.multiplier(self.quirks.setting(self.trainer, sighting.given))

    def is_as_expected(self, sighting: Sighting) -> Tensor:
        """Whether that is all that it did to a library's loss. A later release may do more, or less."""
        if sighting.taken is None or sighting.source is None:
            return torch.tensor(True)
        wanted = sighting.taken.float().mean() * self.multiplier(sighting)
        return torch.isclose(sighting.loss.detach().float().mean(), wanted, rtol=0.01, atol=0, equal_nan=True)

    def fail(self, error: Exception) -> None:
        """An error of compatfix's own: leave the rest to the release."""
        self.failed = True
        guard.turn_off(PARTS, error)
