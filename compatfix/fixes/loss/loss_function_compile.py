"""The `loss_function` getter cannot be compiled, and its cache keeps models alive.

4.46.0 and 4.46.1 put an `lru_cache` on it. Up to 4.47.1 it also runs a regex and may log on every call.
"""

from __future__ import annotations

from typing import Any

from compatfix.core import messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.stock_loss import known_or_causal, named_in
from compatfix.core.versions import Span


def _patch(patcher: Patcher, modeling_utils: Any) -> None:
    losses = modeling_utils.LOSS_MAPPING
    stock = modeling_utils.PreTrainedModel.loss_function.fget

    def getter(stock: Any, model: Any) -> Any:
        loss_type = getattr(model.config, "loss_type", None)
        messages.helped(FIX.id, SAME_RESULT)
        return losses[known_or_causal(named_in(type(model)) if loss_type is None else loss_type)]

    patcher.wrap_property(modeling_utils.PreTrainedModel, "loss_function", getter)
    if hasattr(stock, "cache_clear"):
        stock.cache_clear()


FIX = Fix(
    id="loss-function-compile",
    severity="crash",
    summary="torch.compile crashes or breaks its graph on a model's loss.",
    symptom='On 4.46.0-4.46.1 with torch 2.5, dynamo stops with "expected FunctionType found _lru_cache_wrapper", '
    "and on any torch the same cache keeps up to 128 deleted models in memory. Up to 4.47.1, re.findall and a "
    "logger call break the graph, so fullgraph=True fails.",
    errors=["expected FunctionType found _lru_cache_wrapper"],
    remedy="The loss is looked up without a cache, a regex or logging in the compiled code.",
    upstream=issue(34402),
    affects=({"transformers": Span("4.46.0", "4.48.0")},),
    bites_if=[["compiled"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
)
