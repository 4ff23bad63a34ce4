"""The steps of a Trainer, for a listener."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from compatfix.runs import engines
from compatfix.runs.loop import Listener
from compatfix.runtime import models
from compatfix.runtime.patching import intercept
from compatfix.runtime.protocols import Accelerator, Module, Tensor, Trainer


class TrainerLoop:
    """A `loop.Loop`. Trainer makes or replaces most of these after a run starts, so each is looked up when needed."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    @property
    def accelerator(self) -> Accelerator:
        return self._trainer.accelerator

    @property
    def model(self) -> Module:
        return models.without_torch_wrappers(self._trainer.model)

    @property
    def compiled(self) -> bool:
        return any(map(models.is_compiled, self._trainer.model_wrapped.modules()))

    @property
    def optimizer(self) -> Any:
        return self._trainer.optimizer

    @property
    def engine(self) -> engines.Engine | None:
        return engines.of(self._trainer)

    @property
    def step(self) -> int:
        return int(self._trainer.state.global_step)

    @property
    def accumulation(self) -> int:
        return int(self._trainer.args.gradient_accumulation_steps)

    @property
    def gpus(self) -> int:
        return self._trainer.args.n_gpu

    @property
    def saves(self) -> bool:
        return self._trainer.args.should_save

    def listen(self, listener: Listener) -> Callable[[], None]:
        trainer, scale = self._trainer, 0.0

        def training_step(stock: Callable[..., Tensor], model: Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal scale
            with listener.micro_batch(inputs):
                loss = stock(model, inputs, *args, **kwargs)
            listener.loss(loss)
            if trainer.accelerator.sync_gradients:
                scale = loss_scale(trainer.accelerator)
                listener.gradients()
            return loss

        def on_step_end(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            # A fused optimizer is stepped even after an overflow, and skips by itself. Only the scale shows that.
            skipped = trainer.accelerator.optimizer_step_was_skipped or loss_scale(trainer.accelerator) < scale
            control = stock(*args, **kwargs)
            listener.update(skipped, control.should_training_stop or self.step >= trainer.state.max_steps)
            return control

        stack = ExitStack()
        stack.enter_context(intercept(trainer, "training_step", training_step))
        stack.enter_context(intercept(trainer.callback_handler, "on_step_end", on_step_end))
        return stack.close


def loss_scale(accelerator: Accelerator) -> float:
    """What fp16 multiplies the loss by."""
    return 1.0 if accelerator.scaler is None else float(accelerator.scaler.get_scale())
