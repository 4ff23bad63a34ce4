"""Token weighting before 4.46, where Trainer draws one micro-batch at a time and a window can span epochs.

Reading ahead would change when the data loader draws its random numbers. So the micro-batches get provisional
weights, and the gradient so far is rescaled once the last one has shown the window's total. That happens before
the last backward pass, which is the one that reduces across ranks.
"""

from __future__ import annotations

from typing import Any

import torch

from compatfix.runs.engines import Engine
from compatfix.runtime import functions
from compatfix.runtime.protocols import Tensor, Trainer
from compatfix.scaling.window import BATCHES, ROWS, Batch, Targets, Weight, on_device_of

# A provisional weight is at most about this many times the usual one, so that fp16 gradients do not overflow.
_HEADROOM = 8


def obstacle(trainer: Trainer, engine: Engine) -> str | None:
    """Why the gradient within a window cannot be rescaled: it is not local, or holds more than upstream's step put."""
    steps = (vars(parent).get("training_step") for parent in type(trainer).__mro__)
    if not engine.local_gradients:
        return engine.name
    if trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False):
        return "sync_each_batch"
    if any(map(functions.runs_own_backward, steps)):
        return "a training_step with a backward pass of its own"
    return "LOMO" if "lomo" in str(trainer.args.optim).lower() else None


class RollingWindow:
    """Follows Trainer's own count of micro-batches through a run."""

    def __init__(self, trainer: Trainer, engine: Engine) -> None:
        self._trainer, self._engine = trainer, engine
        self._seen = 0
        self._start()

    def _start(self) -> None:
        self._unit: tuple[Targets, Any] | None = None
        self._weights: list[Any] = []
        self._logged: Any = 0
        self._factor: Any = 1
        self._weighted = self._settled = False

    def next_is_last(self) -> bool:
        """Whether Trainer will step after the coming micro-batch."""
        steps, loader = self._trainer.args.gradient_accumulation_steps, self._trainer.callback_handler.train_dataloader
        try:
            ends_short_epoch = len(loader) <= steps and (self._seen + 1) % len(loader) == 0
        except TypeError:  # a stream
            ends_short_epoch = False
        return ends_short_epoch or (self._seen + 1) % steps == 0

    def enter(self, inputs: object) -> None:
        """Note the micro-batch that is about to run. If an override skips it, it keeps the weight 0."""
        self.batch, self._last = Batch(inputs), self.next_is_last()
        self._seen += 1
        self._weights.append(0)

    def leave(self, logged: Tensor) -> Tensor:
        """Takes what the micro-batch adds to the logged loss, and corrects it for the provisional weights."""
        if not self._last:
            self._logged = self._logged + logged
            return logged
        if self._weighted:
            self._settle()
            logged = logged + on_device_of(logged, self._logged * on_device_of(self._logged, self._factor - 1))
        self._start()
        return logged

    def weight(self, targets: Targets, scale: float, ranks: int) -> Weight:
        """As `Window.weight`. These releases never average over ranks."""
        self._weighted = True
        size = self._weights[-1] = self._relative_size(targets)
        if self._last:
            self._settle()
        return Weight(size * self._factor * (scale / self._trainer.args.gradient_accumulation_steps), size == 0)

    def _settle(self) -> None:
        """Rescale what has been accumulated, once, now that every weight is known."""
        if not self._settled:
            # Equal weights stay as released, whether or not an override skipped some micro-batches.
            total = sum(self._weights) if self._unit and self._unit[0] != BATCHES else len(self._weights)
            self._settled, self._factor = True, self._trainer.args.gradient_accumulation_steps / (total + (total == 0))
            if len(self._weights) > 1 and (isinstance(total, torch.Tensor) or self._factor != 1):
                for gradient in self._engine.gradients():
                    gradient.mul_(on_device_of(gradient, self._factor))

    def _relative_size(self, targets: Targets) -> Any:
        """The micro-batch's size as a multiple of the first one's, which decides the kind of target for all."""
        if self._unit is None:
            sizes = ((one, self.batch.size(one)) for one in (targets, ROWS, BATCHES))
            self._unit = next(pair for pair in sizes if pair[1] is not None)
            if isinstance(self._unit[1], torch.Tensor):
                labels: Tensor = self.batch.scored(targets)
                self._unit = targets, self._unit[1].clamp(min=labels.numel() / _HEADROOM)
        size = self.batch.size(self._unit[0])
        return 1 if size is None else size / self._unit[1]
