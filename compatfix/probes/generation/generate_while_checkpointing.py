"""Generate in training mode, with and without gradient checkpointing."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, models


def probe() -> Finding:
    model, prompt = (
        models.llama(use_cache=True, initializer_range=0.3).train(),
        data.collate(data.tokens(2))["input_ids"],
    )
    right = model.generate(prompt, max_new_tokens=8, min_new_tokens=8)
    model.gradient_checkpointing_enable()
    try:
        wrong = int((model.generate(prompt, max_new_tokens=8, min_new_tokens=8) != right).sum())
    except (RuntimeError, TypeError, AttributeError, ValueError) as error:
        return Finding(True, f"{type(error).__name__}: {str(error)[:100]}")
    return Finding(wrong > 0, f"{wrong} of 16 tokens differ")
