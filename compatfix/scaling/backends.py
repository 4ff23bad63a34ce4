"""The backends under which the step fixes stand aside, because their scaling has not been shown on them."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from compatfix.runtime import messages
from compatfix.runtime.state import process

_OWN_SCALING = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA", "TPU": "XLA"}


def foreign(trainer: Any) -> str | None:
    """The name of the backend, if it is one of those."""
    accelerator = trainer.accelerator
    kind = accelerator.distributed_type.value
    parallelism = getattr(accelerator, "parallelism_config", None)
    if kind in _OWN_SCALING:
        return _OWN_SCALING[kind]
    if getattr(trainer, "is_deepspeed_enabled", False):
        return "DeepSpeed"
    if (
        kind == "TP"
        or any((getattr(parallelism, size, 1) or 1) > 1 for size in ("tp_size", "cp_size", "sp_size"))
        or any((getattr(trainer.model, size, 1) or 1) > 1 for size in ("_tp_size", "tp_size"))
        or getattr(trainer, "is_distributed_loading_by_transformers", False)
    ):
        return "tensor, context or sequence parallelism"
    if trainer.args.n_gpu > 1:
        return "DataParallel (several GPUs in one process; torchrun gives each its own)"
    if getattr(trainer, "use_apex", False):
        return "apex"
    if sys.modules["transformers.trainer"].is_sagemaker_mp_enabled() or "SAGEMAKER" in trainer.args.parallel_mode.name:
        return "SageMaker"
    return None


def in_force(trainer: Any, fix_ids: Iterable[str]) -> frozenset[str]:
    """Those of the fixes that are applied and can act on this trainer. Says why where they cannot."""
    applied = [fix_id for fix_id in fix_ids if fix_id in process.applied]
    backend = foreign(trainer)
    replaced = [name for fix_id in applied for name in process.displaced(fix_id)]
    reason = f"this run uses {backend}" if backend else f"other code replaced {replaced[0]}" if replaced else None
    for fix_id in applied:
        process.aside.pop(fix_id, None)
    if reason is None:
        return frozenset(applied)
    process.aside.update(dict.fromkeys(applied, reason))
    messages.say_once(f"{reason}, so the fixes to token counts and accumulation stand aside; Trainer acts as released.")
    return frozenset()
