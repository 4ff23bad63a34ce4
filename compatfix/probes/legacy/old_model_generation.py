"""Generate with a decoder of 2023 and with a subclass of Llama, and compare with greedy search by hand."""

from __future__ import annotations

from typing import Any

import torch

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import models, published


def _bug(model: Any) -> str | None:
    prompt, made = published.PROMPTS[1:], list[Any]()
    symptoms = ("has no attribute", "unexpected keyword argument", "not compatible with `.generate()`")
    error = crash(lambda: made.append(published.generated(model, prompt, eos_token_id=None)), *symptoms)
    return error or (None if made[0] == published.without_cache(model, prompt) else "it generates wrong tokens")


def probe() -> Finding:
    torch.manual_seed(0)
    subclass = published.SpelledOut(models.llama(initializer_range=0.5).config)
    bugs = {"a subclass of Llama": _bug(subclass), "a decoder": _bug(published.OldDecoder(published.OldConfig()))}
    return any_of(bugs, "both models generate the tokens of greedy search")
