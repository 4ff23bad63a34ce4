"""From 4.48 the `loss_function` getter logs whenever the class's name does not tell the loss, as GPT-2's does not."""

from __future__ import annotations

from typing import Any

from compatfix.core import messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span


def _patch(patcher: Patcher, modeling_utils: Any) -> None:
    losses = modeling_utils.LOSS_MAPPING

    def getter(stock: Any, model: Any) -> Any:
        if getattr(model, "loss_type", None) is None and not hasattr(model, "_loss_function"):
            messages.helped(FIX.id, SAME_RESULT)
            return losses["ForCausalLM"]
        return stock(model)

    patcher.wrap_property(modeling_utils.PreTrainedModel, "loss_function", getter)


FIX = Fix(
    id="default-loss-compile",
    severity="waste",
    summary="torch.compile breaks its graph on the loss of GPT-2 and other models without a task in their name.",
    symptom='With fullgraph=True: "logging.Logger method not supported for non-export cases". Otherwise the graph '
    'is split where transformers logs "`loss_type=None` was set in the config".',
    errors=["logging.Logger method not supported", "loss_type=None was set in the config"],
    remedy="Such a model gets the causal loss, as before, without the message.",
    upstream=source("transformers", "4.48.0", "modeling_utils.py"),
    affects=({"transformers": Span("4.48.0")},),
    bites_if=[["compiled", "no-task-in-name"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
)
