"""Make TrainingArguments with the names of 4.40, and see that each takes effect."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import training


def _fault(took_effect: Callable[[Any], bool], **old: Any) -> str | None:
    if crash(lambda: training.arguments(**old), "unexpected keyword argument"):
        return "TypeError"
    return None if took_effect(training.arguments(**old)) else "ignored"


def probe() -> Finding:
    faults = {
        "evaluation_strategy": _fault(lambda made: made.do_eval, evaluation_strategy="epoch"),
        "warmup_ratio": _fault(lambda made: made.get_warmup_steps(50) == 5, warmup_ratio=0.1),
    }
    return any_of(faults, "both old arguments take effect")
