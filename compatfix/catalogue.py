"""Every fix. Patches are installed in this order, so a later one wraps an earlier one."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterable

from .errors import UnknownFixError
from .fix import Fix

_MODULES = (
    "loss_function_compile",
    "default_loss_compile",
    "settable_loss_function",
    "labels_device",
    "labels_shifted_twice",
    "label_smoothing_shift",
    "hidden_nan_loss",
    "shifted_token_count",
    "accumulation_window",
    "ddp_last_batch_sync",
    "gradient_accumulation",
    "eval_loss_ranks",
    "router_loss_weight",
    "evaluate_before_train",
    "evaluate_before_compiled_train",
    "xla_state",
    "nvidia_smi_once",
    "xla_checkpoint_cache",
    "fsdp_bf16_autocast",
    "resume_weights",
    "resume_data_order",
    "resume_rng_state",
    "resume_position",
    "old_loss_overrides",
    "old_method_overrides",
    "old_training_arguments",
    "old_trainer_arguments",
    "old_callback_arguments",
    "trl_batch_samples",
    "optimizer_train_mode",
    "unwrap_keep_compile",
    "accelerator_loader_arguments",
    "peft_hybrid_cache",
)
FIXES: tuple[Fix, ...] = tuple(importlib.import_module(f"{__package__}.fixes.{name}").FIX for name in _MODULES)
BY_ID = {fix.id: fix for fix in FIXES}


def find(fix_id: str) -> Fix:
    """The fix with this id, or an error that names the closest one."""
    if isinstance(fix_id, str) and fix_id in BY_ID:
        return BY_ID[fix_id]
    import difflib

    text = str(fix_id).lower().replace("_", "-")
    holding = [known for known in BY_ID if text in known]
    closest = difflib.get_close_matches(text, holding or BY_ID, n=1, cutoff=0)[0]
    raise UnknownFixError(f"unknown fix id {fix_id!r}; did you mean {closest!r}?")


def with_requirements(fix_ids: Iterable[str]) -> set[str]:
    """These fixes, and all that they require."""
    return {one for fix_id in fix_ids for one in (fix_id, *with_requirements(BY_ID[fix_id].requires))}


def ids(given: Iterable[str]) -> list[str]:
    """Checked fix ids, from a collection or from a string that lists them."""
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    return [find(name).id for name in names]


def excluded_by_environment() -> dict[str, str]:
    """The fixes that COMPATFIX_DISABLE and COMPATFIX_EXCLUDE turn off, each with the reason."""
    if os.environ.get("COMPATFIX_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return dict.fromkeys(BY_ID, "by COMPATFIX_DISABLE")
    return dict.fromkeys(ids(os.environ.get("COMPATFIX_EXCLUDE", "")), "by COMPATFIX_EXCLUDE")
