"""Token weighting before 4.46, where Trainer draws one micro-batch at a time and a window can span epochs.

Reading ahead would change when the data loader draws its random numbers. So the micro-batches get provisional
weights, and the gradient so far is rescaled once the last one has shown the window's total. That happens before
the last backward pass, which is the one that reduces across ranks.
"""

from __future__ import annotations

from typing import Any

import torch

from .window import BATCHES, ROWS, Batch, Targets, beside, weighted

# A provisional weight is at most about this many times the usual one, so that fp16 gradients do not overflow.
_HEADROOM = 8


class RunningWindow:
    """Follows Trainer's own count of micro-batches through a run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._seen = 0
        self._start()

    def _start(self) -> None:
        self._units: dict[str, Any] = {}
        self._weights: list[Any] = []
        self._logged: Any = 0
        self.mended = False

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
        self.batch, self._last, self._rescaled = Batch(inputs), self.next_is_last(), False
        self._seen += 1
        self._weights.append(1)
        self.correction: Any = 0

    def leave(self, logged: Any) -> None:
        """Note what the micro-batch added to the logged loss."""
        if self._last:
            self._start()
        else:
            self._logged = self._logged + logged

    def share(self, mean: Any, targets: Targets) -> Any:
        """What the micro-batch adds to the gradient. `correction` is what it owes to the logged loss beyond that."""
        self.mended = True
        steps = self._trainer.args.gradient_accumulation_steps
        weight = self._weights[-1] = self._weight(targets)
        if not self._last:
            return weighted(mean, weight, steps)
        total = sum(self._weights)
        if isinstance(total, torch.Tensor):
            total = total + total.logical_not()
        if len(self._weights) > 1 and not self._rescaled and (isinstance(total, torch.Tensor) or total != steps):
            self._rescaled = True
            _rescale(self._trainer.model_wrapped, steps / total)
            self.correction = self._logged * beside(mean, steps / total - 1)
        return weighted(mean, weight, total)

    def _weight(self, targets: Targets) -> Any:
        """The micro-batch's size, as a multiple of the first one's."""
        targets, size = next((one, n) for one in (targets, ROWS, BATCHES) if (n := self.batch.size(one)) is not None)
        if targets.kind not in self._units:
            counted = isinstance(size, torch.Tensor)
            self._units[targets.kind] = size.clamp(min=self.batch.labels.numel() / _HEADROOM) if counted else size
        return size / self._units[targets.kind]


def _rescale(model: Any, factor: Any) -> None:
    # Between synchronisations FSDP keeps the whole local gradient on its flat parameters.
    flat = {id(one): one for module in model.modules() if (one := vars(module).get("_handle")) is not None}
    parameters = [handle.flat_param for handle in flat.values()] or model.parameters()
    for gradient in [one.grad for one in parameters if one.grad is not None]:
        gradient.mul_(beside(gradient, factor))
