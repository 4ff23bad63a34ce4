"""From 4.47 Trainer gives the label count to any `forward` with `**kwargs`. The composite models hand it on to their
encoder, and their own loss is a plain mean.
"""

from __future__ import annotations

from compatfix.core import functions, gate, models
from compatfix.core.calls import RAISES, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span

_ID = "encoder-decoder-count"
_FORWARDS = tuple(f"{kind}EncoderDecoderModel.forward" for kind in ("", "Vision", "Speech"))


def _withhold_count(call: Call) -> Edit | None:
    forward = type(models.unwrap(call.instance.model)).forward
    is_composite = getattr(forward, "__qualname__", "") in _FORWARDS and functions.is_upstream(forward)
    if not (is_composite and call.instance.model_accepts_loss_kwargs):
        return None
    return Edit(RAISES, assign=[(vars(call.instance), "model_accepts_loss_kwargs", False)])


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="Donut, TrOCR and other encoder-decoder composites cannot be trained.",
    symptom="\"TypeError: ViTModel.forward() got an unexpected keyword argument 'num_items_in_batch'\".",
    errors=[".forward() got an unexpected keyword argument num_items_in_batch"],
    remedy="Trainer does not give these models num_items_in_batch.",
    upstream=issue(36744),
    # On 4.47.0 and 4.48.0 the stock training_step drops the count. A subclass's hands it on, as does the fixed one.
    affects=({"transformers": Span("4.47.0", "4.50.0")},),
    bites_if=[["composite-model"]],
    hooks=(gate.after("transformers.trainer:Trainer.__init__", _withhold_count),),
    requires=("gradient-accumulation",),
    only_if="the model is an EncoderDecoderModel, or its vision or speech kind",
)
