"""Freeze an image model's embeddings, and checkpoint its layers with reentrance."""

from __future__ import annotations

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import models


def probe() -> Finding:
    model = models.vit().train()
    model.vit.embeddings.requires_grad_(False)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
    model(pixel_values=torch.randn(2, 3, 8, 8), labels=torch.tensor([0, 1])).loss.backward()
    missing = [weight.grad is None for weight in model.parameters() if weight.requires_grad]
    return Finding(any(missing), f"{sum(missing)} of {len(missing)} trainable tensors get no gradient")
