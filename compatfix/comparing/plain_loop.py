"""Traces a loop that neither Trainer nor an Accelerator runs, such as Lightning's, from its optimizer's steps.

The weights do not change before a step, so its forward passes and losses are kept, and told to the tracer then.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from compatfix.comparing import sketches, writing
from compatfix.comparing.progress import progress
from compatfix.comparing.tracing import Tracer
from compatfix.core import order
from compatfix.core.declarations import SCRATCH
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Tensor
from compatfix.core.state import process
from compatfix.training.runs.loop import Listener, Loop, model_inputs

_KEPT = 256  # forward passes and losses of a step


class Weights(torch.nn.Module):  # type: ignore[misc]
    """The models that ran, and the optimizer's other tensors, which are named by their shape."""

    def __init__(self) -> None:
        super().__init__()
        self.models: list[Any] = []
        self.others: list[Tensor] = []

    @property
    def config(self) -> Any:
        """The first model's."""
        return getattr(self.models[0], "config", None) if self.models else None

    def named_parameters(self, **_: object) -> Iterator[tuple[str, Tensor]]:
        """Each tensor once."""
        named = {id(weight): (f"tensor_of_{'x'.join(map(str, weight.shape))}", weight) for weight in self.others}
        for model in self.models:
            named |= {id(weight): (name, weight) for name, weight in model.named_parameters()}
        return iter(named.values())


class PlainLoop:
    """What the tracer and the record read of a `Loop`. The first optimizer that steps is the one that is followed."""

    name, gradient_scale, gpus = "torch", 1.0, 1
    engine = loader = collator = arguments = tokenizer = None

    def __init__(self) -> None:
        self.model, self.optimizer, self.step, self.accumulation = Weights(), None, 0, 1
        self.accelerator = SimpleNamespace(mixed_precision="no", device=torch.device("cpu"), num_processes=1)
        self.saves = os.environ.get("RANK", "0") == "0"
        self._inputs: list[dict[str, Any]] = []
        self._losses: list[Tensor] = []
        self._random: str | None = None
        self._depth, self._has_gradients = 0, False
        self._history = writing.History([], process.facts, False)
        self._tracer = Tracer(cast("Loop", self), self._stepped, with_values=True)

    def listen(self, listener: Listener) -> Callable[[], None]:
        """The tracer is told directly."""
        return lambda: None

    def forward(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """A model is called with gradients on."""
        self.model.models += [model] * (not self.step and not any(model is known for known in self.model.models))
        self._inputs += [model_inputs(args, kwargs)] * (len(self._inputs) < _KEPT)
        self._random = self._random or sketches.random_state()
        if torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled():
            self.accelerator.mixed_precision = "autocast"

    def backward(self, stock: Callable[..., None], loss: Tensor, /, *args: Any, **kwargs: Any) -> None:
        """In place of `Tensor.backward`."""
        if self._is_on and loss.numel() == 1 and len(self._losses) < _KEPT:
            self._losses.append(loss.detach().clone())
        stock(loss, *args, **kwargs)

    @property
    def _is_on(self) -> bool:
        return not progress.has_tracer and not progress.is_done

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A closure runs the passes inside the step. An optimizer may step another, or call its parent's `step`."""
        self._depth += 1
        if self._depth > 1 or not self._is_on or self.optimizer not in (None, optimizer):
            return None
        self.optimizer, closure = optimizer, args[1] if args[1:] else kwargs.get("closure")
        if not callable(closure):
            return self._gradients()

        def followed() -> Any:
            loss = closure()
            self._gradients()
            return loss

        return args[:1], {**kwargs, "closure": followed}

    def _gradients(self) -> None:
        if self._has_gradients or self.optimizer is None:
            return
        self._has_gradients, self.accumulation = True, len(self._losses) or 1
        self.model.others = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        self.accelerator.device = self.model.others[0].device
        if self.accelerator.device.type == "xla":  # there each reading of a tensor would compile a graph
            return progress.finish()
        with suppress(Exception):
            self.accelerator.num_processes = torch.distributed.get_world_size()
        for inputs in self._inputs or [{}]:
            with self._tracer.micro_batch(inputs):
                self._tracer.drew(self._random)
        for loss in self._losses:
            self._tracer.loss(loss)
        return self._tracer.gradients()

    def after_step(self, optimizer: Any, *_: object) -> None:
        """The weights have their update."""
        self._depth -= 1
        progress.steps += not self._depth
        if not self._depth and self._has_gradients and optimizer is self.optimizer:
            self._inputs, self._losses, self._random, self._has_gradients = [], [], None, False
            self.step += 1
            self._tracer.update(skipped=False, last=False)

    def _stepped(self, traced: dict[str, Any], done: bool) -> None:
        self._history.traced = traced
        writing.write_private(cast("Loop", self), self._history, Path(os.environ[SCRATCH]))
        if done:
            progress.finish()


def start() -> None:
    """Once the process has made its first optimizer."""
    loop = PlainLoop()
    progress.on_forward = loop.forward
    register_optimizer_step_pre_hook(loop.before_step)
    register_optimizer_step_post_hook(loop.after_step)
    Patcher(order.RECORDING).wrap(torch.Tensor, "backward", loop.backward, traced=True)
