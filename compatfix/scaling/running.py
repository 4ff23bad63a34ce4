"""Token weighting before 4.46, where Trainer draws one micro-batch at a time and a window can span epochs.

Reading ahead would change when the data loader draws its random numbers. So the micro-batches get provisional
weights, and the gradient so far is rescaled once the last one has shown the window's total. That happens before
the last backward pass, which is the one that reduces across ranks.
"""

from __future__ import annotations

from typing import Any

import torch

from compatfix.scaling.window import BATCHES, ROWS, Batch, Share, Targets, beside

# A provisional weight is at most about this many times the usual one, so that fp16 gradients do not overflow.
_HEADROOM = 8


class RunningWindow:
    """Follows Trainer's own count of micro-batches through a run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._seen = 0
        self._start()

    def _start(self) -> None:
        self._unit: tuple[Targets, Any] | None = None
        self._weights: list[Any] = []
        self._logged: Any = 0
        self._factor: Any = 1
        self.mended = self._settled = False

    def next_is_last(self) -> bool:
        """Whether Trainer will step after the coming micro-batch."""
        steps, loader = self._trainer.args.gradient_accumulation_steps, self._trainer.callback_handler.train_dataloader
        try:
            ends_short_epoch = len(loader) <= steps and (self._seen + 1) % len(loader) == 0
        except TypeError:  # a stream
            ends_short_epoch = False
        return ends_short_epoch or (self._seen + 1) % steps == 0

    def enter(self, inputs: Any) -> None:
        """Note the micro-batch that is about to run."""
        self.batch, self._last = Batch(inputs), self.next_is_last()
        self._seen += 1
        self._weights.append(0)

    def runs(self) -> None:
        """Upstream's step is running, so the micro-batch is not one that an override skips."""
        self._weights[-1] = 1

    def leave(self, logged: Any) -> Any:
        """Takes what the micro-batch adds to the logged loss, and corrects it for the provisional weights."""
        if not self._last:
            self._logged = self._logged + logged
            return logged
        if self.mended:
            self._settle()
            logged = logged + beside(logged, self._logged * beside(self._logged, self._factor - 1))
        self._start()
        return logged

    def share(self, mean: Any, targets: Targets) -> Share:
        """What the micro-batch adds to the gradient."""
        self.mended = True
        weight = self._weights[-1] = self._weight(targets)
        if self._last:
            self._settle()
        return _weighted(mean, weight * self._factor, self._trainer.args.gradient_accumulation_steps)

    def _settle(self) -> None:
        """Rescale what has been accumulated, once, now that every weight is known."""
        if not self._settled:
            total = sum(self._weights)
            self._settled, self._factor = True, self._trainer.args.gradient_accumulation_steps / (total + (total == 0))
            if len(self._weights) > 1 and (isinstance(total, torch.Tensor) or self._factor != 1):
                _rescale(self._trainer.model_wrapped, self._factor)

    def _weight(self, targets: Targets) -> Any:
        """The micro-batch's size as a multiple of the first one's, which decides the kind of target for all."""
        if self._unit is None:
            targets, size = next(
                (one, n) for one in (targets, ROWS, BATCHES) if (n := self.batch.size(one)) is not None
            )
            counted = isinstance(size, torch.Tensor)
            self._unit = targets, size.clamp(min=self.batch.labels.numel() / _HEADROOM) if counted else size
        size = self.batch.size(self._unit[0])
        return 1 if size is None else size / self._unit[1]


def _weighted(mean: Any, weight: Any, total: Any) -> Share:
    return Share(mean * beside(mean, weight / total), weight == 0)


def _rescale(model: Any, factor: Any) -> None:
    # Between synchronisations FSDP keeps the whole local gradient on its flat parameters.
    flat = (getattr(vars(module).get("_handle"), "flat_param", None) for module in model.modules())
    parameters = {id(one): one for one in flat if one is not None}.values() or model.parameters()
    for gradient in [one.grad for one in parameters if one.grad is not None]:
        gradient.mul_(beside(gradient, factor))
