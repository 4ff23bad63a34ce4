"""Use the spellings of the newest release, and see that each argument takes effect."""

from __future__ import annotations

from collections.abc import Callable

import torch

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import folders, models, training


def _loads_in_half() -> bool:
    model = models.llama()
    return bool(type(model).from_pretrained(folders.saved(model), dtype=torch.bfloat16).dtype == torch.bfloat16)


def _bug(takes_effect: Callable[[], bool]) -> str | None:
    error = crash(takes_effect, "unexpected keyword argument", "warmup_steps must be", "not JSON serializable")
    return error or (None if takes_effect() else "ignored")


def probe() -> Finding:
    bugs = {
        "dtype": _bug(_loads_in_half),
        "warmup_steps": _bug(lambda: training.arguments(warmup_steps=0.1).get_warmup_steps(50) == 5),
        "activation_checkpointing": _bug(
            lambda: training.arguments(activation_checkpointing=True).gradient_checkpointing
        ),
    }
    return any_of(bugs, "each argument takes effect")
