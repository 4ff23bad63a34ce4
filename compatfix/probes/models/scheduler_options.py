"""Give the inverse square root a timescale."""

from __future__ import annotations

from typing import Any

from compatfix.probes import Finding
from compatfix.probes.kit import models, training


def probe() -> Finding:
    options: dict[str, Any] = {
        "lr_scheduler_type": "inverse_sqrt",
        "lr_scheduler_kwargs": {"timescale": 99},
        "warmup_steps": 2,
    }
    trainer = training.trainer_for(models.Plain(), None, **options)
    trainer.create_optimizer_and_scheduler(400)
    factor = trainer.lr_scheduler.lr_lambdas[0](299)
    return Finding(abs(factor - 0.5) > 1e-6, f"three timescales after the warm-up the learning rate is x{factor:.3f}")
