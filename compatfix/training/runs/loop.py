"""A training loop and its steps, as the watch, the record and `check` get them, whoever runs the loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from compatfix.core.protocols import Accelerator, Module, Tensor


def innermost(optimizer: Any) -> Any:
    """Torch's optimizer, under the wrappers of accelerate and DeepSpeed."""
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def tokenizer_in(processor: Any) -> Any:
    """A processor's tokenizer; anything else as it is."""
    return getattr(processor, "tokenizer", processor)


def model_inputs(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a forward pass by name. Whole numbers that come first are the tokens."""
    tokens = bool(args) and hasattr(args[0], "is_floating_point") and not args[0].is_floating_point()
    return {**{"input_ids" if tokens and not place else str(place): one for place, one in enumerate(args)}, **kwargs}


class Listener:
    """Is told of the parts of each optimizer step, in this order. Each method may be left as it is."""

    def micro_batch(self, batch: Any) -> AbstractContextManager[Any]:
        """A micro-batch is about to run. Its forward pass does so inside the context."""
        return nullcontext()

    def forward(self, inputs: Mapping[str, Any]) -> None:
        """What the model is given for it."""

    def before_backward(self) -> None:
        """Only a loop that is written by hand tells of this."""

    def loss(self, loss: Tensor) -> None:
        """What the micro-batch adds to the step's loss."""

    def gradients(self) -> None:
        """The step's last backward pass has run. Trainer has not yet clipped the gradients, unless DeepSpeed runs."""

    def update(self, skipped: bool, last: bool) -> None:
        """The optimizer has stepped, or the loss scaler has `skipped` that. No step follows the `last`."""


class Loop(Protocol):
    """`trainer_loop` and `accelerate_loop` each have one."""

    name: str

    @property
    def accelerator(self) -> Accelerator: ...
    @property
    def model(self) -> Module:
        """Without the wrappers of torch and of the engine."""

    @property
    def compiled(self) -> bool:
        """Whether torch.compile runs any part of the model."""

    @property
    def optimizer(self) -> Any: ...
    @property
    def optimizers(self) -> int: ...
    @property
    def engine(self) -> str | None:
        """The name of its adapter, if it has one."""

    @property
    def loader(self) -> Any: ...
    @property
    def collator(self) -> Any: ...
    @property
    def arguments(self) -> Any:
        """Trainer's, or None."""

    @property
    def gradient_scale(self) -> float:
        """What the gradients are multiplied by when a listener is told of them."""

    @property
    def tokenizer(self) -> Any:
        """Also that of a processor. None if the loop has none."""

    @property
    def scores_with_model(self) -> bool:
        """Whether the loss is the one that the model makes of its labels."""

    @property
    def is_sft(self) -> bool:
        """Whether TRL's SFTTrainer runs it."""

    @property
    def step(self) -> int:
        """The optimizer steps so far, with those before a resume."""

    @property
    def accumulation(self) -> int:
        """The micro-batches of a whole step."""

    @property
    def gpus(self) -> int:
        """Those that this process uses."""

    @property
    def saves(self) -> bool:
        """Whether this rank writes files."""

    def listen(self, listener: Listener) -> Callable[[], None]:
        """Tell the listener of every step, until the function that this returns is called."""
