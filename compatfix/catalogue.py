"""Every fix. Patches are installed in this order, so a later one wraps an earlier one."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Iterable

from .errors import UnknownFixError
from .fix import Fix

_MODULES = (
    "loss_function_compile",
    "settable_loss_function",
    "labels_device",
    "shifted_token_count",
    "accumulation_window",
    "ddp_last_batch_sync",
    "gradient_accumulation",
    "eval_loss_ranks",
    "router_loss_weight",
)
FIXES: tuple[Fix, ...] = tuple(importlib.import_module(f"{__package__}.fixes.{name}").FIX for name in _MODULES)
BY_ID = {fix.id: fix for fix in FIXES}


def find(fix_id: str) -> Fix:
    """The fix with this id, or an error that names the closest one."""
    if isinstance(fix_id, str) and fix_id in BY_ID:
        return BY_ID[fix_id]
    text = str(fix_id).lower().replace("_", "-")
    holding = [known for known in BY_ID if text in known]
    closest = difflib.get_close_matches(text, holding or BY_ID, n=1, cutoff=0)[0]
    raise UnknownFixError(f"unknown fix id {fix_id!r}; did you mean {closest!r}?")


def with_requirements(fix_ids: Iterable[str]) -> set[str]:
    """These fixes, and all that they require."""
    return {one for fix_id in fix_ids for one in (fix_id, *with_requirements(BY_ID[fix_id].requires))}
