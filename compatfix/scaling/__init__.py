"""One mechanism for every bug in how Trainer counts and scales a loss. `step.py` has it in order.

The fixes that list HOOKS each turn on one part of it. Importing this file imports no torch.
"""

from __future__ import annotations

from types import ModuleType

from compatfix import runs
from compatfix.core.record import Hook
from compatfix.runtime.patching import Patcher

TOKEN_COUNT = "shifted-token-count"
ACCUMULATION = "gradient-accumulation"
EVAL_RANKS = "eval-loss-ranks"
ROUTER = "router-loss-weight"
PARTS = (TOKEN_COUNT, ACCUMULATION, EVAL_RANKS, ROUTER)

COUNT = "num_items_in_batch"
SCALER = "scaler"  # the name under which a run keeps its Scaler


def _start(run: runs.Run) -> None:
    from compatfix.scaling import step

    step.start(run)


def _install(patcher: Patcher, module: ModuleType) -> None:
    from compatfix.scaling import hooks

    hooks.install(patcher, module)


HOOKS = (
    Hook("transformers.trainer", _install),
    *runs.subscribe(PARTS, _start),
    Hook("transformers.modeling_utils", _install),
    Hook("liger_kernel.transformers.model.loss_utils", _install),
)
