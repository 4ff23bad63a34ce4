"""One mechanism for every bug in how Trainer counts and scales a loss. `step.py` has it in order.

The fixes that list HOOKS each turn on one part of it. Importing this file imports no torch.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.training import runs

TOKEN_COUNT = "shifted-token-count"
ACCUMULATION = "gradient-accumulation"
EVAL_RANKS = "eval-loss-ranks"
ROUTER = "router-loss-weight"
PARTS = (TOKEN_COUNT, ACCUMULATION, EVAL_RANKS, ROUTER)

COUNT = "num_items_in_batch"

_INSTALL = "compatfix.training.scaling.hooks:install"
HOOKS = (
    gate.installing("transformers.trainer", _INSTALL, "scaling"),
    *runs.subscribe("compatfix.training.scaling.step:start", "scaling"),
    gate.installing("transformers.modeling_utils", _INSTALL, "scaling", when=("transformers.trainer",)),
    gate.installing("liger_kernel.transformers.model.loss_utils", _INSTALL, "scaling", when=("transformers.trainer",)),
)
