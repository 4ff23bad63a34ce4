"""torch's DataParallel, which Trainer uses unasked when one process sees several GPUs."""

from __future__ import annotations

import torch

from compatfix.runs.engines.base import Engine
from compatfix.runtime.protocols import Tensor, Trainer


class DataParallel(Engine):
    """Every tensor is split on its first axis, each replica gives a loss, and Trainer takes their plain mean."""

    name = "DataParallel"

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.replicas = trainer.args.n_gpu

    def count_for_model(self, count: Tensor) -> Tensor:
        """A scalar cannot be split (4.50), and with a single row only the first replica runs (4.51 to 4.56)."""
        if isinstance(count, torch.Tensor) and count.numel() == 1:
            return count.reshape(1, 1).expand(self.replicas, 1)
        return count
