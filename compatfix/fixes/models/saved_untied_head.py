"""transformers 4 ties by the config on loading, so a head that was trained apart from the embeddings is lost.

The saved config is made to say what the weights are, so the folder loads right without compatfix.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.fixes.guard import deciding
from compatfix.fixes.models import heads
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher, Shadow
from compatfix.runtime.protocols import Module

_ID = "saved-untied-head"


def _wrongly_tied(model: Module) -> list[Any]:
    """The configs by which loading would tie a head that has values of its own."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    head = model.get_output_embeddings()
    if head is None or getattr(model, "_hf_peft_config_loaded", False):  # an adapter is saved without a config
        return []
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return []
    text = getattr(model.config, "text_config", None)
    tying = [config for config in (model.config, text) if getattr(config, "tie_word_embeddings", False)]
    if not tying or not heads.differ(getattr(head, "weight", None), getattr(table, "weight", None)):
        return []
    if text is not None and not getattr(text, "tie_word_embeddings", False):  # the language model's word counts
        return []
    if getattr(model.config, "is_encoder_decoder", False):
        # There the same option also scales the decoder's output, or ties the encoder's embeddings to the decoder's.
        messages.say_once(
            "the head differs from the embeddings but the config says tied, so from_pretrained will lose one of them. "
            "Keep the adapter unmerged, or restore the saved tensors with load_state_dict into a model that is untied."
        )
        return []
    own_rule = getattr(type(model).tie_weights, "__module__", "") != base.__module__  # type: ignore[attr-defined]
    return [] if own_rule and text is None else tying


def _save(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        with deciding(_ID):
            for config in _wrongly_tied(model):
                stack.enter_context(Shadow(config, "tie_word_embeddings", False))
                messages.acted(_ID, "a head of its own was saved as tied", "the saved config now says that it is not")
        return stock(model, *args, **kwargs)


def _patch(patcher: Patcher, modeling: Any) -> None:
    patcher.wrap(modeling.PreTrainedModel, "save_pretrained", _save)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A head that was trained apart from tied embeddings is lost on saving and loading.",
    symptom="No message is printed. The merged model is good, and the one loaded from its folder is not.",
    remedy="The saved config says tie_word_embeddings=False. An encoder-decoder model gets a warning instead.",
    upstream=issue(45127),
    affects=({"transformers": Span("4.38.0", "5.0.0")},),
    bites_if=[["head-trained-apart"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    only_if="the head of a tied model gets its own weights, as with PEFT's modules_to_save and merge_and_unload",
)
