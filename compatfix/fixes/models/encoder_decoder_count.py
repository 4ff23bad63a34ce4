"""From 4.47 Trainer gives the label count to any `forward` with `**kwargs`. The composite models hand it on to their
encoder, and their own loss is a plain mean.
"""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime import functions, messages, models
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "encoder-decoder-count"
_FORWARDS = tuple(f"{kind}EncoderDecoderModel.forward" for kind in ("", "Vision", "Speech"))


def _init(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
    stock(trainer, *args, **kwargs)
    with fail_safe(_ID):
        forward = type(models.unwrap(trainer.model)).forward
        composite = getattr(forward, "__qualname__", "") in _FORWARDS and functions.is_upstream(forward)
        if composite and trainer.model_accepts_loss_kwargs:
            vars(trainer)["model_accepts_loss_kwargs"] = False
            messages.acted(_ID)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "__init__", _init)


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
    hooks=(Hook("transformers.trainer", _patch),),
    requires=("gradient-accumulation",),
    only_if="the model is an EncoderDecoderModel, or its vision or speech kind",
)
