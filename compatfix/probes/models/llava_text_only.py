"""Run LLaVA on text alone."""

from __future__ import annotations

import torch

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import models


def probe() -> Finding:
    model, text = models.llava(), torch.arange(4, 9)[None]
    return crashes(lambda: model(input_ids=text), "'NoneType' object has no attribute", "text alone gives logits")
