"""What the mechanism asks of an engine, answered for accelerate's own `backward`: one device, DDP and FSDP."""

from __future__ import annotations

from typing import Any

from compatfix.core.protocols import Tensor, Trainer
from compatfix.training.runs import Run
from compatfix.training.runs.batches import on_device_of


class Engine:
    """One process with one model. Every engine averages gradients over the ranks that hold different data."""

    name = "one device"
    replicas = 1  # copies of the model in this process, among which a micro-batch is split
    sharing = 1  # ranks that are given the same micro-batch
    whole_tensors = True  # each parameter and its gradient can be read whole on every rank
    local_gradients = True  # within a window, the gradient so far is this rank's own and can be rescaled

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def start(self, run: Run) -> None:
        """Make the engine step when Trainer does."""

    def divisor(self, options: dict[str, Any]) -> int:
        """What `accelerator.backward(loss, **options)` divides by. It is 1 in most releases from 4.46.2."""
        return self.trainer.accelerator.gradient_accumulation_steps

    def released_divisor(self) -> int:
        """The same for the options that the release's own step gives."""
        return self.divisor({})

    def for_backward(self, loss: Tensor, options: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """What to give `accelerator.backward`, for the gradient of a loss that is scaled already."""
        divisor = self.trainer.accelerator.gradient_accumulation_steps
        return loss if divisor == 1 else loss * divisor, options

    def count_for_model(self, count: Tensor) -> Tensor:
        """The window's count in the form that reaches every replica."""
        return count

    def has_gradient(self) -> bool:
        """Whether a backward pass has left one since the last step, as far as that can be seen."""
        return self.whole_tensors and any(gradient.is_sparse or gradient.any() for gradient in self.gradients())

    def rescale(self, factor: Any) -> None:
        """Multiply the gradient so far."""
        for gradient in self.gradients():
            gradient.mul_(on_device_of(gradient, factor))

    def gradients(self) -> list[Tensor]:
        """What has been accumulated so far."""
        return [weight.grad for weight in self.trainer.model_wrapped.parameters() if weight.grad is not None]


class Ddp(Engine):
    """A whole model on every rank."""

    name = "DDP"


class Fsdp(Engine):
    """FSDP 1 and 2."""

    name = "FSDP"
    whole_tensors = False

    def gradients(self) -> list[Tensor]:
        """Between synchronisations FSDP 1 keeps the whole local gradient on its flat parameters."""
        handles = (vars(module).get("_handle") for module in self.trainer.model_wrapped.modules())
        flat = {id(handle): handle.flat_param for handle in handles if handle is not None}
        return [one.grad for one in flat.values() if one.grad is not None] if flat else super().gradients()
