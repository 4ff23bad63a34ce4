"""With rollouts of one length, DAPO's gradient is GRPO's."""

from __future__ import annotations

import trl

from compatfix.probes import Finding
from compatfix.probes.kit import models, preferences


def probe() -> Finding:
    if "dapo" not in str(getattr(trl, "GRPOConfig", object).__doc__):
        return Finding(False, "this release has no DAPO")
    options = {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "generation_kwargs": {"min_new_tokens": 8}}
    dapo, grpo = (preferences.rollouts(models.llama(), loss_type=loss, **options)[1] for loss in ("dapo", "grpo"))
    return Finding(abs(dapo / grpo - 1) > 0.01, f"gradient x{dapo / grpo:.3f}")
