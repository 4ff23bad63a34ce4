"""What compatfix uses of Trainer and of a model. Their members differ by release, so the less stable ones are Any."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Protocol

# torch is not a dependency, so a tensor has no checked type. The name tells the reader what is meant.
Tensor = Any


class Module(Protocol):
    """A `torch.nn.Module`. Its submodules, and the members of a PreTrainedModel, are reached as attributes."""

    training: bool
    forward: Callable[..., Any]
    _modules: dict[str, Any]

    def modules(self) -> Iterator[Module]: ...
    def parameters(self, recurse: bool = ...) -> Iterator[Tensor]: ...
    def named_parameters(self, *, remove_duplicate: bool = ...) -> Iterator[tuple[str, Tensor]]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...


class Accelerator(Protocol):
    """An `accelerate.Accelerator`."""

    num_processes: int
    gradient_accumulation_steps: int
    sync_gradients: bool
    step: int

    def gather(self, tensor: Tensor) -> Tensor: ...
    def __getattr__(self, name: str) -> Any: ...


class HasAccelerator(Protocol):
    """A trainer, or a loop."""

    @property
    def accelerator(self) -> Accelerator: ...


class Arguments(Protocol):
    """A `transformers.TrainingArguments`."""

    gradient_accumulation_steps: int
    n_gpu: int
    max_steps: int
    num_train_epochs: float
    should_save: bool
    output_dir: str

    def __getattr__(self, name: str) -> Any: ...


class Trainer(Protocol):
    """A `transformers.Trainer`."""

    args: Arguments
    accelerator: Accelerator
    model: Module
    model_wrapped: Module
    compute_loss: Callable[..., Any]
    training_step: Callable[..., Tensor]
    _globalstep_last_logged: int
    _train_batch_size: int

    def __getattr__(self, name: str) -> Any: ...
