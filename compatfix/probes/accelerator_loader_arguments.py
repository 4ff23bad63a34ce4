"""Make a Trainer."""

from __future__ import annotations

from . import Finding, crashes
from .kit import models, training


def probe() -> Finding:
    return crashes(lambda: training.trainer_for(models.llama(), None), "unexpected keyword argument", "Trainer is made")
