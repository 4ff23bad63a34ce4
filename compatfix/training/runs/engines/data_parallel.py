"""torch's DataParallel, which Trainer uses unasked when one process sees several GPUs."""

from __future__ import annotations

import sys

from compatfix.core.protocols import Module, Tensor, Trainer
from compatfix.training.runs.batches import is_tensor
from compatfix.training.runs.engines.base import Engine


class SeveralGpus(Engine):
    """Under DataParallel, tensors are split on their first axis, and Trainer takes the mean of the replicas' losses.

    Trainer does not wrap every model: a quantised one stays whole. It wraps after a run starts, so that is looked up.
    """

    def __init__(self, trainer: Trainer, model: Module | None) -> None:
        super().__init__(trainer)
        self._model = model

    @property
    def replicas(self) -> int:  # type: ignore[override]
        """As many as the wrapper that Trainer built has."""
        model = self.trainer.model_wrapped if self._model is None else self._model
        model = model._modules.get("_orig_mod", model)
        wrapped = isinstance(model, sys.modules["torch"].nn.DataParallel)
        return (len(model.device_ids) or self.trainer.args.n_gpu) if wrapped else 1

    @property
    def name(self) -> str:  # type: ignore[override]
        """What Trainer built."""
        return "DataParallel" if self.replicas > 1 else Engine.name

    def count_for_model(self, count: Tensor) -> Tensor:
        """A scalar cannot be split (4.50), and with a single row only the first replica runs (4.51 to 4.56)."""
        if is_tensor(count) and self.replicas > 1 and count.numel() == 1:
            return count.reshape(1, 1).expand(self.replicas, 1)
        return count
