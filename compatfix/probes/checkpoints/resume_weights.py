"""Save changed weights with Trainer, load them with another, and count the tensors that differ."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import models, training


def _lost(make: Callable[[], Any]) -> str | None:
    trained, fresh = make(), make()
    with torch.no_grad():
        for weight in trained.parameters():
            weight.add_(torch.randn_like(weight))
    saving = training.trainer_for(trained, None)
    saving.save_model()
    training.trainer_for(fresh, None)._load_from_checkpoint(saving.args.output_dir)
    lost = [not torch.equal(*pair) for pair in zip(trained.parameters(), fresh.parameters())]
    return f"{sum(lost)} of {len(lost)} tensors lost" if any(lost) else None


def probe() -> Finding:
    faults = {"Llava": _lost(models.llava), "Mixtral": _lost(models.mixtral), "ViT": _lost(models.vit)}
    return any_of(faults, "every tensor of three models is restored")
