"""Train on two ranks, and compare their weights."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, ranks, training


def _drift() -> float:
    model = models.llama()
    training.trainer_for(model, data.tokens(16), max_steps=2, gradient_accumulation_steps=2, learning_rate=0.1).train()
    return ranks.drift(model)


def probe() -> Finding:
    drift = ranks.on_two_ranks(_drift)
    return Finding(drift > 0, f"the ranks' weights differ by {drift:.2g}")
