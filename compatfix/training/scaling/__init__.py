"""One mechanism for every bug in how Trainer counts and scales a loss. `step.py` has it in order.

The fixes that list HOOKS each turn on one part of it. Importing this file imports no torch.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.fix import TRAINING, WITH_TRAINER
from compatfix.core.versions import Span
from compatfix.training import runs

TOKEN_COUNT = "shifted-token-count"
ACCUMULATION = "gradient-accumulation"
EVAL_RANKS = "eval-loss-ranks"
ROUTER = "router-loss-weight"
PARTS = (TOKEN_COUNT, ACCUMULATION, EVAL_RANKS, ROUTER)

COUNT = "num_items_in_batch"
FLAG = "model_accepts_loss_kwargs"
REASSIGNED = "_compatfix_loss_kwargs_declared"
IGNORES_FLAG = Span("4.46.0", "4.48.1")  # these releases do not divide for it

_INSTALL = "compatfix.training.scaling.hooks:install"
HOOKS = (
    # At once, so that other code that wraps `training_step` wraps ours.
    gate.installing("transformers.trainer", _INSTALL, "scaling", WITH_TRAINER),
    *runs.subscribe("compatfix.training.scaling.step:start", "scaling"),
    gate.installing("transformers.modeling_utils", _INSTALL, "scaling", when=TRAINING),
    gate.installing("liger_kernel.transformers.model.loss_utils", _INSTALL, "scaling", when=TRAINING),
)
