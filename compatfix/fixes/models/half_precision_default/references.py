"""TRL compares a policy with its reference, which must compute in the same precision to agree with it at the start."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core.record import Hook
from compatfix.fixes.models.half_precision_default import upcasting
from compatfix.fixes.models.half_precision_default.upcasting import ID, MARK
from compatfix.runtime import models
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module, Trainer


def _load_reference(stock: Callable[..., Module], /, *args: Any, **kwargs: Any) -> Module:
    """TRL loads the policy's checkpoint again, and names the policy's dtype. That makes a copy, and is no choice."""
    made = stock(*args, **kwargs)
    with fail_safe(ID):
        same = (one for one in upcasting.marked_models if one.name_or_path == made.name_or_path)
        if mark := max((vars(one).get(MARK) or 0 for one in same if one.dtype is kwargs.get("dtype")), default=0):
            for part in models.pretrained_parts(made):
                vars(part)[MARK] = mark
                upcasting.marked_models.add(part)
    return made


def _precompute(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    with fail_safe(ID):
        upcasting.upcast_for(trainer)
    return stock(trainer, *args, **kwargs)


def _patch_utilities(patcher: Patcher, utilities: ModuleType) -> None:
    if hasattr(utilities, "create_model_from_path"):
        patcher.wrap_everywhere(utilities, "create_model_from_path", _load_reference, ("trl",))


def _patch_trainer(patcher: Patcher, module: ModuleType) -> None:
    for cls in (vars(module).get(name) for name in ("DPOTrainer", "KTOTrainer")):
        if cls and "_precompute_ref_logps" in vars(cls):
            patcher.wrap(cls, "_precompute_ref_logps", _precompute)


HOOKS = (
    Hook("trl.trainer.utils", _patch_utilities),
    *(Hook(f"trl.trainer.{name}_trainer", _patch_trainer) for name in ("dpo", "kto")),
)
