"""DeepSpeed, ZeRO 0 to 3. Its engine divides by the accumulation steps, and steps the optimizer, itself."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from compatfix.core import functions
from compatfix.core.protocols import Tensor, Trainer
from compatfix.core.versions import Span, loaded_in
from compatfix.training.runs import Run
from compatfix.training.runs.engines.base import Engine


class DeepSpeed(Engine):
    """The engine is made after a run starts, so it is looked up when needed."""

    name = "DeepSpeed"
    whole_tensors = local_gradients = False

    @staticmethod
    def runs(trainer: Trainer) -> bool:
        """Whether the trainer uses DeepSpeed."""
        return bool(trainer.is_deepspeed_enabled or trainer.accelerator.distributed_type.value == "DEEPSPEED")

    @staticmethod
    def shares_data(trainer: Trainer) -> bool:
        """Whether its configuration gives several ranks one micro-batch."""
        config = getattr(getattr(trainer.accelerator.state, "deepspeed_plugin", None), "deepspeed_config", {})
        sizes = config.get("tensor_parallel", {}).get("autotp_size", 1), config.get("sequence_parallel_size", 1)
        return any(isinstance(size, int) and size > 1 for size in sizes)

    def _engine(self) -> Any:
        return self.trainer.accelerator.deepspeed_engine_wrapped.engine

    def start(self, run: Run) -> None:
        """Early releases of accelerate leave the engine to count micro-batches, so it misses a short window's end."""
        from accelerate.utils.deepspeed import DeepSpeedEngineWrapper

        accelerator = self.trainer.accelerator

        def backward(method: Callable[..., None], loss: Tensor, **options: Any) -> None:
            engine = self._engine()
            own = engine._is_gradient_accumulation_boundary
            engine.set_gradient_accumulation_boundary(accelerator.sync_gradients)
            try:
                method(loss, **options)
            finally:
                engine._is_gradient_accumulation_boundary = own

        if "sync_gradients" not in functions.signature(DeepSpeedEngineWrapper.backward).parameters:
            run.intercept(accelerator, "backward", backward)
        if loaded_in("transformers", Span("4.46.2", "4.47.1")):  # ZeRO 2 and 3 refuse no_sync, and none needs it
            run.intercept(accelerator, "no_sync", lambda method, model: nullcontext())

    def divisor(self, options: dict[str, Any]) -> int:
        """Trainer turns the division off from 4.49; the engine's own attribute, if it is set, has the last word."""
        engine = self._engine()
        forced = getattr(engine, "scale_wrt_gas", None)
        divides = options.get("scale_wrt_gas", True) if forced is None else forced
        return engine.gradient_accumulation_steps() if divides else 1

    def released_divisor(self) -> int:
        """The same for the options that the release's own step gives."""
        return self.divisor({"scale_wrt_gas": loaded_in("transformers", Span(fixed="4.49.0"))})

    def for_backward(self, loss: Tensor, options: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        """Some versions divide at the model's outputs, which would miss a part of the loss that is taken earlier.

        Under ZeRO 0, 0.19.8 does so even when told not to, if the loss is such an output. So it is always a new tensor.
        """
        options = {**options, "scale_wrt_gas": False}
        return loss * self.divisor(options), options
