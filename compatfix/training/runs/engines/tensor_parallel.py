"""Tensor parallelism, alone or within data parallelism."""

from __future__ import annotations

from compatfix.core.protocols import Trainer
from compatfix.training.runs.engines.base import Engine


def tensor_ranks(trainer: Trainer) -> int:
    """Over how many ranks each layer is split. Releases keep that in different places."""
    accelerator = trainer.accelerator
    plans = (getattr(accelerator, "parallelism_config", None), getattr(accelerator.state, "torch_tp_plugin", None))
    sizes = [getattr(trainer.model, "_tp_size", None), *(getattr(plan, "tp_size", None) for plan in plans)]
    return max(size or 1 for size in sizes)


class TensorParallel(Engine):
    """The ranks of a group compute one loss on the same data, so a total over all ranks repeats each target."""

    name = "tensor parallelism"
    whole_tensors = local_gradients = False

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self.sharing = tensor_ranks(trainer)
