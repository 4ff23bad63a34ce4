"""Give a prepared plateau scheduler with patience 2 a score, and a worse one."""

from __future__ import annotations

import torch
from accelerate import Accelerator

from compatfix.probes import Finding
from compatfix.probes.kit import ranks


def _rate() -> float:
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    _, plateau = Accelerator(cpu=True).prepare(optimizer, plateau)
    for score in (1.0, 1.1):
        plateau.step(score)
    return float(optimizer.param_groups[0]["lr"])


def probe() -> Finding:
    rate = ranks.on_two_ranks(_rate)
    return Finding(rate != 1, f"on two ranks, the learning rate after one worse metric is x{rate:g}")
