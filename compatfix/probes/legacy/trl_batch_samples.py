"""Take one step with TRL's DPO trainer."""

from __future__ import annotations

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import preferences


def probe() -> Finding:
    trainer = preferences.trainer_for("DPO", max_steps=1)
    return crashes(trainer.train, "object has no attribute 'generate'", "DPO takes a step")
