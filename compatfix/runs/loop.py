"""A training loop and its steps, as the watch, the record and `check` get them, whoever runs the loop."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from compatfix.runs.engines import Engine
from compatfix.runtime.protocols import Accelerator, Module, Tensor


class Listener:
    """Is told of the parts of each optimizer step, in this order. Each method may be left as it is."""

    def micro_batch(self, batch: Any) -> AbstractContextManager[Any]:
        """A micro-batch is about to run. Its forward and backward passes do so inside the context."""
        return nullcontext()

    def loss(self, loss: Tensor) -> None:
        """What the micro-batch adds to the step's loss."""

    def gradients(self) -> None:
        """The step's last backward pass has run. The gradients are on the model's parameters, not yet clipped."""

    def update(self, skipped: bool, last: bool) -> None:
        """The optimizer has stepped, or the loss scaler has `skipped` that. No step follows the `last`."""


class Loop(Protocol):
    """`trainer_loop.TrainerLoop` is one."""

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
    def engine(self) -> Engine | None:
        """None if it has no adapter."""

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
