"""From 4.56 Trainer copies the tokenizer's special ids to the model's configs, also those that it does not have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import Call
from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_ID = "dropped-token-ids"
_NAMES = ("bos_token_id", "eos_token_id", "pad_token_id")


def _align(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call = Call(stock, args, kwargs)
    model = call["model"] if "model" in call.named() else call.instance.model
    text = getattr(model.config, "get_text_config", lambda: None)()
    configs = (model.config, text, getattr(model, "generation_config", None))
    before = [(config, name, getattr(config, name, None)) for config in configs for name in _NAMES]
    call.run()
    for config, name, value in before:
        if value is not None and getattr(config, name) is None:
            setattr(config, name, value)
            messages.acted(_ID, f"Trainer dropped the model's {name}, as the tokenizer has none", "it is now kept")


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    if hasattr(trainer_module, "align_special_tokens"):
        patcher.wrap(trainer_module, "align_special_tokens", _align, takes=("model",))
    else:
        patcher.wrap(trainer_module.Trainer, "_align_special_tokens", _align)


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
