"""Token weighting before 4.46, where Trainer draws one micro-batch at a time and a window can span epochs.

Reading ahead would change when the data loader draws its random numbers. So the micro-batches get provisional
weights, and the gradient so far is rescaled once the last one has shown the window's total. That happens before
the last backward pass, which is the one that reduces across ranks.

A router loss follows the main loss's weights here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core.protocols import Module, Tensor, Trainer
from compatfix.training.runs.batches import is_tensor, on_device_of
from compatfix.training.runs.engines import Engine
from compatfix.training.scaling import owners
from compatfix.training.scaling.window import BATCHES, ROWS, Batch, Targets, Weight

# A provisional weight is at most about this many times the usual one, so that fp16 gradients do not overflow.
_HEADROOM = 8


def obstacle(trainer: Trainer, engine: Engine) -> str | None:
    """Why the gradient within a window cannot be rescaled: it is not local, or holds more than upstream's step put."""
    if not engine.local_gradients:
        return engine.name
    if trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False):
        return "sync_each_batch"
    if owners.runs_own_backward(trainer):
        return "a training_step with a backward pass of its own"
    return "LOMO" if "lomo" in str(trainer.args.optim).lower() else None


class RollingWindow:
    """Follows Trainer's own count of micro-batches through a run."""

    count = None

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine, self._seen = trainer, engine, 0
        # From `rounded-steps`: whether the run ends with a window of this size, and what makes Trainer step on it.
        self.ends_early: Callable[[int], bool] = lambda size: False
        self.ended_early: Callable[[], None] = lambda: None
        self._start()

    def _start(self) -> None:
        self._unit: tuple[Targets, Any] | None = None
        self._weights: list[Any] = []
        self._logged: Any = 0
        self._factor: Any = None  # until every weight is known

    def _next_is_last(self) -> bool:
        steps, loader = self._trainer.args.gradient_accumulation_steps, self._trainer.callback_handler.train_dataloader
        try:
            ends_short_epoch = len(loader) <= steps and (self._seen + 1) % len(loader) == 0
        except TypeError:  # a stream
            ends_short_epoch = False
        return ends_short_epoch or (self._seen + 1) % steps == 0 or self.ends_early(len(self._weights) + 1)

    def accumulate(self, stock: Callable[..., Any], *models: Module) -> Any:
        """Wraps accelerate's, so that it reduces gradients on the micro-batch that Trainer steps after."""
        accelerator = self._trainer.accelerator
        accelerator.step = accelerator.gradient_accumulation_steps - 1 if self._next_is_last() else 0
        return stock(*models)

    def advance(self, inputs: object) -> None:
        """Note the micro-batch that is about to run. If an override skips it, it keeps the weight 0."""
        self.batch, self._last = Batch(inputs), self._next_is_last()
        self._seen += 1
        self._weights.append(0)

    def leave(self, logged: Tensor) -> Tensor:
        """Takes what the micro-batch adds to the logged loss, and corrects it for the provisional weights."""
        if not self._last:
            self._logged = self._logged + logged
            return logged
        if self._unit:
            logged = logged + on_device_of(logged, self._logged * on_device_of(self._logged, self._settled() - 1))
        if self.ends_early(len(self._weights)):
            self.ended_early()
        self._start()
        return logged

    def weight(self, targets: Targets, ranks: int = 1) -> Weight:
        """As `Window.weight`. These releases never average over ranks."""
        size = self._weights[-1] = self._relative_size(targets)
        factor = self._settled() if self._last else 1
        return Weight(size * factor / self._trainer.args.gradient_accumulation_steps, size == 0)

    def _settled(self) -> Any:
        """What the provisional weights are to be multiplied by. The first call rescales the gradient so far."""
        if self._factor is None:
            # Equal weights stay as they are, whether or not an override skipped some micro-batches.
            total = sum(self._weights) if self._unit and self._unit[0] != BATCHES else len(self._weights)
            self._factor = self._trainer.args.gradient_accumulation_steps / (total + (total == 0))
            if len(self._weights) > 1 and (is_tensor(total) or self._factor != 1):
                self._engine.rescale(self._factor)
        return self._factor

    def _relative_size(self, targets: Targets) -> Any:
        """The micro-batch's size as a multiple of the first one's, which decides the kind of target for all."""
        if self._unit is None:
            sizes = ((one, self.batch.size(one)) for one in (targets, ROWS, BATCHES))
            self._unit = next(pair for pair in sizes if pair[1] is not None)
            if is_tensor(self._unit[1]):
                self._unit = targets, self._unit[1].clamp(min=self.batch.labels.numel() / _HEADROOM)  # type: ignore[union-attr]
        size = self.batch.size(self._unit[0])
        return 1 if size is None else size / self._unit[1]
