"""The steps of a Trainer, for a listener."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from compatfix.core import functions, models
from compatfix.core.hooking import hooked
from compatfix.core.patching import intercept
from compatfix.core.protocols import Accelerator, Module, Tensor, Trainer
from compatfix.core.state import process
from compatfix.training.runs import engines
from compatfix.training.runs.batches import field
from compatfix.training.runs.loop import Listener, innermost, model_inputs, tokenizer_in


class TrainerLoop:
    """A `loop.Loop`. Trainer makes or replaces most of these after a run starts, so each is looked up when needed."""

    name, optimizers = "Trainer", 1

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
    def engine(self) -> str | None:
        engine = engines.of(self._trainer)
        return engine.name if engine else None

    @property
    def loader(self) -> Any:
        # transformers 4.49 puts it on the state, and leaves the handler's empty.
        return getattr(self._trainer.state, "train_dataloader", self._trainer.callback_handler.train_dataloader)

    @property
    def collator(self) -> Any:
        return self._trainer.data_collator

    @property
    def arguments(self) -> Any:
        return self._trainer.args

    @property
    def gradient_scale(self) -> float:
        return loss_scale(self.accelerator)

    @property
    def tokenizer(self) -> Any:
        held = vars(self._trainer)  # the names that it once had are properties that warn
        given = held.get("processing_class") or held.get("tokenizer")
        return tokenizer_in(given or getattr(held["data_collator"], "tokenizer", None))

    @property
    def scores_with_model(self) -> bool:
        stock = functions.is_upstream(self._trainer.compute_loss, ("transformers", "trl"))
        return bool(process.facts.loss.get("library")) or (stock and not vars(self._trainer).get("compute_loss_func"))

    @property
    def is_sft(self) -> bool:
        return any(
            parent.__name__ == "SFTTrainer" and parent.__module__[:4] == "trl."
            for parent in type(self._trainer).__mro__
        )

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
        steps_in_backward = self.engine == "DeepSpeed"

        def training_step(stock: Callable[..., Tensor], model: Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal scale
            told: set[str] = set()
            # Trainer takes the labels out for its label smoother, which scores them as the model would.
            labels = {"labels": field(inputs, "labels")} if trainer.label_smoother is not None else {}

            def forward(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
                if "forward" not in told and sys.modules["torch"].is_grad_enabled():
                    told.add("forward")
                    listener.forward({**labels, **model_inputs(args, kwargs)})

            def gradients(*_: object) -> None:
                if "gradients" not in told:
                    told.add("gradients")
                    listener.gradients()

            with ExitStack() as stack:
                stack.enter_context(listener.micro_batch(inputs))
                stack.enter_context(hooked(model, forward, before=True))
                if steps_in_backward and hasattr(innermost(self.optimizer), "register_step_pre_hook"):
                    stack.enter_context(innermost(self.optimizer).register_step_pre_hook(gradients))
                loss = stock(model, inputs, *args, **kwargs)
            listener.loss(loss)
            if trainer.accelerator.sync_gradients and not steps_in_backward:
                scale = loss_scale(trainer.accelerator)
                gradients()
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
