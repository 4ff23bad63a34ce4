"""From 5.24 `generate` calls its cache `cache`. PEFT looks under the old name, and takes every step for the first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.fix import Fix, source
from compatfix.core.patching import intercept
from compatfix.core.protocols import Module
from compatfix.core.versions import Span

_ID, _OLD, _NEW = "peft-cache-keyword", "past_key_values", "cache"


def _prepare(stock: Callable[..., dict[str, Any]], model: Module, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    if not model.active_peft_config.is_prompt_learning:
        return stock(model, *args, **kwargs)
    name = _NEW

    def under_the_old_name(prepare: Callable[..., dict[str, Any]], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        nonlocal name
        inputs = prepare(*args, **kwargs)
        name = _OLD if _OLD in inputs else _NEW
        # Without caching, every step is the first.
        return {**inputs, _OLD: None if inputs.get("use_cache") is False else inputs.get(name), _NEW: None}

    with intercept(model, "base_model_prepare_inputs_for_generation", under_the_old_name):
        inputs = stock(model, *args, **kwargs)
    messages.acted(_ID)
    del inputs[_NEW]
    inputs[name] = inputs.pop(_OLD)
    return inputs


_CLASSES = ("PeftModelForCausalLM", "PeftModelForSeq2SeqLM")


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="With prefix or prompt tuning, generate gives other tokens than the model's own forward pass.",
    symptom='No message is printed, or "You cannot specify both `cache` and `past_key_values`".',
    errors=["You cannot specify both cache and past_key_values"],
    remedy="PEFT is shown the cache under the name that it knows.",
    upstream=source("peft", "0.14.0", "peft_model.py"),
    affects=({"peft": Span("0.14.0", "0.22.0"), "transformers": Span("5.24.0")},),
    bites_if=[["adapter"]],
    hooks=tuple(gate.around(f"peft.peft_model:{name}.prepare_inputs_for_generation", _prepare) for name in _CLASSES),
    only_if="you generate with prefix, prompt or P-tuning",
)
