"""Evaluate a compiled model first, then train it on two ranks, and compare their weights."""

from __future__ import annotations

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, ranks, training


def _drift() -> float:
    torch._dynamo.config.disable = True  # the wrapper is what matters, not what it compiles
    torch.manual_seed(0)
    model, rows = models.Plain(), data.tokens(4)
    options = {"torch_compile": True, "torch_compile_backend": "eager", "learning_rate": 0.1, "max_steps": 1}
    trainer = training.trainer_for(model, rows, None, None, **options)
    trainer.evaluate(rows)
    trainer.train()
    return ranks.drift(model)


def probe() -> Finding:
    drift = ranks.on_two_ranks(_drift)
    return Finding(drift > 0, f"the ranks' weights differ by {drift:.2g}")
