"""TRL's helpers for chat formats."""

from __future__ import annotations

from typing import Any

from compatfix.core.protocols import Module

_START, _END = "<|im_start|>", "<|im_end|>"
_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' ~ turn['role'] ~ '\n' ~ turn['content'] ~ '<|im_end|>\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)
SIMPLE_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ (turn['role'] | capitalize) ~ ': ' ~ turn['content'] ~ '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


def setup_chat_format(
    model: Module, tokenizer: Any, format: str = "chatml", resize_to_multiple_of: int | None = None
) -> tuple[Module, Any]:
    """Give the tokenizer ChatML's tokens and template, and the model the embeddings and ids that go with them."""
    if format != "chatml":
        raise ValueError(f'setup_chat_format supports only the format "chatml", not {format!r}')
    tokenizer.add_special_tokens({"additional_special_tokens": [_START, _END]})
    tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token = _START, _END, _END
    tokenizer.chat_template = _CHATML
    model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=resize_to_multiple_of)
    for settings in filter(None, (getattr(model, name, None) for name in ("config", "generation_config"))):
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(settings, name, getattr(tokenizer, name))
    return model, tokenizer
