"""From 4.56 Trainer copies the tokenizer's special ids to the model's configs, also those that it does not have."""

from __future__ import annotations

from functools import partial
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher

_ID = "dropped-token-ids"
_NAMES = ("bos_token_id", "eos_token_id", "pad_token_id")


def _align(on_trainer: bool, stock: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    before = []
    with fail_safe(_ID):
        model = first.model if on_trainer else first
        text = getattr(model.config, "get_text_config", lambda: None)()
        configs = (model.config, text, getattr(model, "generation_config", None))
        before = [(config, name, getattr(config, name, None)) for config in configs for name in _NAMES]
    result = stock(first, *args, **kwargs)
    for config, name, value in before:
        if value is not None and getattr(config, name) is None:
            setattr(config, name, value)
            messages.acted(_ID, f"Trainer dropped the model's {name}, as the tokenizer has none", "it is now kept")
    return result


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    if hasattr(trainer_module, "align_special_tokens"):
        patcher.wrap(trainer_module, "align_special_tokens", partial(_align, False), takes=("model",))
    else:
        patcher.wrap(trainer_module.Trainer, "_align_special_tokens", partial(_align, True))


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="Training sets the config's bos_token_id to None if the tokenizer has no such token.",
    symptom="\"Updated tokens: {'bos_token_id': None}\", and the saved config has none.",
    errors=["The tokenizer has new PAD/BOS/EOS tokens that differ from the model config"],
    remedy="An id that the tokenizer lacks stays as the model had it, as from 5.18. So do eos and pad.",
    upstream=issue(48592),
    affects=({"transformers": Span("4.56.0", "5.18.0")},),
    bites_if=[["tokenizer-lacks-token"]],
    hooks=(Hook("transformers.trainer", _patch),),
    only_if="the tokenizer lacks a special token that the config has, as Qwen's lacks bos",
)
