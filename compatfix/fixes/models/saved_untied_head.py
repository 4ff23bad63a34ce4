"""transformers 4 ties by the config on loading, so a head that was trained apart from the embeddings is lost.

The saved config is made to say what the weights are, so the folder loads right without compatfix. In T5 the same
option also scales the decoder's output, so the saved head takes over that factor.

Encoder-decoders outside the families of T5, BART, Marian and Whisper only get a warning.
"""

from __future__ import annotations

import sys
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import CONTRADICTS, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.patching import Shadow
from compatfix.core.protocols import Module
from compatfix.core.versions import Span
from compatfix.files import saving
from compatfix.fixes.models import _heads as heads
from compatfix.training import checkpoints

_ID = "saved-untied-head"
# Encoder-decoder models in which the option only ties, and those in which it also scales.
_PLAIN = ("bart", "mbart", "pegasus", "m2m_100", "marian", "blenderbot", "whisper")
_SCALING = ("t5", "mt5", "umt5", "longt5")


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
        kind = model.config.model_type
        # Trainer copies a checkpoint into a model whose config still says tied, which would scale the head again.
        if kind in _PLAIN or (kind in _SCALING and not checkpoints.in_progress()):
            return tying
        messages.alarm(
            f"{_ID}: the head differs from the embeddings but the config says tied, so loading will lose one of them. "
            + (
                "Resuming is not affected, nor is what save_model writes."
                if kind in _SCALING
                else "Keep them unmerged."
            )
        )
        return []
    own_rule = getattr(type(model).tie_weights, "__module__", "") != base.__module__  # type: ignore[attr-defined]
    return [] if own_rule and text is None else tying


def _untied_tensors(model: Module, given: dict[str, Any] | None) -> dict[str, Any]:
    """What an encoder-decoder needs once nothing is tied: the embeddings under each name, and the head's factor."""
    tensors, table = dict(given or model.state_dict()), model.get_input_embeddings().weight
    names = [name for name, weight in model.named_parameters(remove_duplicate=False) if weight is table]
    tensors.update({name: tensors[name].clone() for name in names[1:] if name in tensors})
    if model.config.model_type in _SCALING:
        tensors["lm_head.weight"] = tensors["lm_head.weight"] * model.config.d_model**-0.5
    return tensors


def _untie(save: saving.Save) -> Edit | None:
    if not (configs := _wrongly_tied(model := save.saved)):
        return None
    is_seq2seq = getattr(model.config, "is_encoder_decoder", False)
    return Edit(
        CONTRADICTS,
        "an untied head would have been saved as tied",
        "the saved config now has tie_word_embeddings=False",
        {"state_dict": _untied_tensors(model, save["state_dict"])} if is_seq2seq else {},
        during=[Shadow(config, "tie_word_embeddings", False) for config in configs],
    )


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A head that was trained apart from tied embeddings is lost on saving and loading.",
    symptom="No message is printed. The merged model is good, and the one loaded from its folder is not.",
    remedy="The saved config says tie_word_embeddings=False. T5's head is saved with the factor that tying implied.",
    upstream=issue(45127),
    affects=({"transformers": Span("4.38.0", "5.0.0")},),
    bites_if=[["head-trained-apart"]],
    hooks=(*saving.BEFORE.add(_untie, saving.MODEL), checkpoints.HOOK),
    only_if="the head of a tied model gets its own weights, as with PEFT's modules_to_save and merge_and_unload",
)
