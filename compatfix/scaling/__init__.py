"""One mechanism for every fault in how Trainer counts and scales a loss.

During a run's first micro-batch, `observer` follows the loss from the model to Trainer, and `plan` decides once what it
is, from whose code made it (`owners`, `library_loss`). After that, `training` only does arithmetic with the plan, the
`window`'s counts, the release's `quirks` and the engine. The fixes that list HOOKS each turn on one part of it.

Imports run in this order: hooks; training, evaluation; deciding; scaler, summary; plan; library_loss; observer;
owners, recorder, the windows; engines, quirks. Only this file is imported before torch is.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from compatfix import runs
from compatfix.core.record import Hook

TOKEN_COUNT = "shifted-token-count"
ACCUMULATION = "gradient-accumulation"
EVAL_RANKS = "eval-loss-ranks"
ROUTER = "router-loss-weight"
WINDOW = "accumulation-window"
PARTS = (TOKEN_COUNT, ACCUMULATION, EVAL_RANKS, ROUTER)

COUNT = "num_items_in_batch"
SCALER = "scaler"  # the name under which a run keeps its Scaler


def _late(module: str, name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(f"{__name__}.{module}"), name)(*args)


HOOKS = (
    Hook("transformers.trainer", _late("hooks", "install")),
    *runs.subscribe(PARTS, _late("training", "start")),
    Hook("transformers.modeling_utils", _late("recorder", "install")),
    Hook("liger_kernel.transformers.model.loss_utils", _late("recorder", "install_in_liger")),
)
