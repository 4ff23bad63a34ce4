"""One mechanism for every fault in how Trainer counts and scales a loss.

It does not know what a release does to a loss. It watches what the model computed (`witness`, `graph`,
`reading`), knows the accumulation window (`window`), asks whose loss it is (`ownership`), works out the
micro-batch's share of the window's mean (`share`), and hands that to `backward` (`hooks`). The fixes that list
HOOKS each turn on one part of it. Only this file is imported before torch is.
"""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Hook
from compatfix.runtime.patching import Patcher

TOKEN_COUNT = "shifted-token-count"
ACCUMULATION = "gradient-accumulation"
EVAL_RANKS = "eval-loss-ranks"
ROUTER = "router-loss-weight"
WINDOW = "accumulation-window"
PARTS = (TOKEN_COUNT, ACCUMULATION, EVAL_RANKS, ROUTER)

COUNT = "num_items_in_batch"


def _patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    from compatfix.scaling import hooks

    hooks.install(patcher, trainer_module.Trainer)


def _patch_models(patcher: Patcher, modeling_utils: Any) -> None:
    from compatfix.scaling import witness

    witness.install(patcher, modeling_utils.PreTrainedModel)


HOOKS = (Hook("transformers.trainer", _patch_trainer), Hook("transformers.modeling_utils", _patch_models))
