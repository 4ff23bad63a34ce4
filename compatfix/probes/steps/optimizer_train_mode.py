"""Take one training step."""

from __future__ import annotations

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    trainer = training.trainer_for(models.llama(), data.tokens(2), max_steps=1)
    return crashes(trainer.train, "has no attribute 'train'", "a step runs")
