"""The engines under which a step is fixed, one adapter each. Under any other, the step fixes turn off."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from compatfix.core import guard
from compatfix.core.protocols import Module, Trainer
from compatfix.training.runs.engines.base import Ddp, Engine, Fsdp
from compatfix.training.runs.engines.data_parallel import SeveralGpus
from compatfix.training.runs.engines.deepspeed import DeepSpeed
from compatfix.training.runs.engines.tensor_parallel import TensorParallel, tensor_ranks

__all__ = ["Engine", "for_fixes", "of", "unknown"]

_WITHOUT_ADAPTER = {"MEGATRON_LM": "Megatron-LM", "XLA": "XLA", "TPU": "XLA"}


def unknown(trainer: Trainer) -> str | None:
    """The name of the trainer's engine, if it has no adapter."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    loaded_as = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if name := _WITHOUT_ADAPTER.get(trainer.accelerator.distributed_type.value):
        return name
    swifts = getattr(getattr(trainer, "template", None), "sequence_parallel_size", 1)
    if swifts != 1 or any((getattr(parallelism, size, 1) or 1) > 1 for size in ("cp_size", "sp_size")):
        return "context or sequence parallelism"
    if getattr(loaded_as, "enable_expert_parallel", False) or (getattr(loaded_as, "pp_size", 1) or 1) > 1:
        return "expert or pipeline parallelism"
    if DeepSpeed.runs(trainer) and DeepSpeed.shares_data(trainer):
        return "DeepSpeed's tensor or sequence parallelism"
    if getattr(trainer, "use_apex", False):
        return "apex"
    if sys.modules["transformers.trainer"].is_sagemaker_mp_enabled() or "SAGEMAKER" in trainer.args.parallel_mode.name:
        return "SageMaker"
    return None


def of(trainer: Trainer, model: Module | None = None) -> Engine | None:
    """The adapter for the trainer's engine, if there is one. `model` is the one that an evaluation has wrapped."""
    if unknown(trainer):
        return None
    if DeepSpeed.runs(trainer):
        return DeepSpeed(trainer)
    if tensor_ranks(trainer) > 1:
        return TensorParallel(trainer)
    if trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False):
        return Fsdp(trainer)
    if trainer.args.n_gpu > 1:
        return SeveralGpus(trainer, model)
    return Ddp(trainer) if trainer.accelerator.num_processes > 1 else Engine(trainer)


def for_fixes(trainer: Trainer, fix_ids: Iterable[str], model: Module | None = None) -> Engine | None:
    """The same; where there is none, these fixes turn off and say so."""
    engine = of(trainer, model)
    if engine is None:
        reason = f"this run uses {unknown(trainer)}"
        message = f"{reason}, so the fixes to token counts and gradient accumulation are not applied."
        guard.stand_aside(fix_ids, reason, message)
    return engine
