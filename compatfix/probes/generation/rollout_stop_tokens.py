"""Train GRPO on a model that has a second stop token, and often samples it."""

from __future__ import annotations

import torch
import trl

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, preferences


def probe() -> Finding:
    if not hasattr(trl, "GRPOTrainer") or not hasattr(trl.GRPOTrainer, "_generate_and_score_completions"):
        return Finding(False, "this release has no GRPO, or one from before 0.16")
    model = models.llama()
    model.generation_config.eos_token_id = [2, 5]
    model.lm_head.register_forward_hook(lambda _, given, logits: logits + 4.0 * torch.arange(data.WORDS).eq(5))
    late = sum("t5" in words[:-1] for words in preferences.rollouts(model)[0])
    return Finding(late > 0, f"{late} of 8 rollouts go on after it")
