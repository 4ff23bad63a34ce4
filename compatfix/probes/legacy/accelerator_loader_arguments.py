"""Make a Trainer."""

from __future__ import annotations

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import models, training


def probe() -> Finding:
    return crashes(lambda: training.trainer_for(models.llama(), None), "unexpected keyword argument", "Trainer is made")
