"""Make Llama's rotary embedding from its sizes, and look up the default kind of rotary embedding."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch
from transformers.models.llama import modeling_llama

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import models


def _bug(make: Any, base: float) -> str | None:
    made: list[Any] = []
    if error := crash(lambda: made.append(make()), "default", "unexpected keyword argument", "has no attribute"):
        return error
    wanted = base ** -torch.linspace(0, 1, len(made[0]) + 1)[:-1]
    return None if torch.allclose(made[0], wanted) else "the frequencies are wrong"


def probe() -> Finding:
    bugs = {"LlamaRotaryEmbedding": _bug(lambda: modeling_llama.LlamaRotaryEmbedding(8, base=100.0).inv_freq, 100.0)}
    if importlib.util.find_spec("transformers.modeling_rope_utils"):
        table = importlib.import_module("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS
        bugs["ROPE_INIT_FUNCTIONS"] = _bug(lambda: table["default"](models.llama().config, None)[0], 10000.0)
    return any_of(bugs, "the frequencies are right")
