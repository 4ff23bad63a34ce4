"""Train a model whose loss is NaN, and see whether anything says so."""

from __future__ import annotations

import logging
import logging.handlers
import math

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    messages = logging.handlers.BufferingHandler(10_000)
    for name in ("compatfix", "transformers"):
        logging.getLogger(name).addHandler(messages)
        logging.getLogger(name).setLevel(logging.WARNING)
    model = models.llama()
    model.lm_head.weight.data.fill_(math.nan)
    logged = training.record(model, data.tokens(2), max_steps=1)[0].loss
    warned = any("NaN" in one.getMessage() for one in messages.buffer)
    return Finding(
        math.isfinite(logged) and not warned, f"NaN is logged as {logged}, {'with' if warned else 'without'} a warning"
    )
