"""What training and evaluation share: the setting, the observer, and Trainer's own count."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix import runs
from compatfix.runs.engines import Engine
from compatfix.runtime.protocols import Module, Tensor
from compatfix.scaling import COUNT, PARTS, counts, library_loss, quirks
from compatfix.scaling.library_loss import LibraryLoss
from compatfix.scaling.observer import Observer, Sighting
from compatfix.scaling.owners import Owners
from compatfix.scaling.plan import Setting
from compatfix.scaling.window import Batch, Window


class Scaler:
    """Mends the losses of one training run, or of one evaluation batch."""

    def __init__(self, run: runs.Run, engine: Engine) -> None:
        self.trainer = trainer = run.trainer
        ranks = trainer.accelerator.num_processes if quirks.averages_tokens(trainer) else 1
        self.setting = Setting(trainer, run.fix_ids, Owners(trainer), engine, quirks.loaded(), ranks)
        self.observer = Observer(trainer, self.setting.owners)
        self.window: Window | None = None
        self.stock_count: Tensor | int | None = None  # upstream's latest, to tell it from one that a subclass makes
        self.count_is_stock = False
        self.replaces_count = counts.may_replace(self.setting)
        self.failed = False
        self._spread: Tensor | None = None

    def upstream_loss(self, stock: Callable[..., Any], model: Module, inputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call upstream's `compute_loss`."""
        if args:
            kwargs.update(zip(("return_outputs", COUNT), args))
        engine = self.setting.engine
        if engine.replicas > 1 and COUNT in kwargs and self.setting.owners.loss_func is None:
            is_windows, kwargs[COUNT] = self.is_windows_count(kwargs[COUNT]), engine.count_for_model(kwargs[COUNT])
            self._spread = kwargs[COUNT] if is_windows else None
        if self.observer.active:
            return self.observer.upstream_loss(stock, model, inputs, **kwargs)
        return stock(self.trainer, model, inputs, **kwargs)

    def read(self, loss: Tensor, sighting: Sighting | None, batch: Batch, own_labels: bool) -> LibraryLoss | None:
        """What the loss is, if it is a library's."""
        if sighting is None or sighting.source is None:
            return None
        return library_loss.read(loss, sighting.source, batch if own_labels else None)

    def is_windows_count(self, count: Tensor | int | None) -> bool:
        """Whether this is the count that was handed out with the window, perhaps spread over replicas."""
        return count is (self.window.count if self.window else None) or (count is not None and count is self._spread)

    def fail(self, error: Exception) -> None:
        """An error of compatfix's own: leave the rest to the release."""
        self.failed = True
        runs.give_up(PARTS, runs.describe(error), error)
