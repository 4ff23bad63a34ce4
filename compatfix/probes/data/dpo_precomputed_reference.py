"""Train DPO on precomputed log probabilities, and see whether the loss ever moves."""

from __future__ import annotations

import math

from compatfix.probes import Finding
from compatfix.probes.kit import models, preferences


def probe() -> Finding:
    options = {"precompute_ref_log_probs": True, "max_steps": 3, "learning_rate": 0.05, "beta": 1.0}
    loss = preferences.without_reference(models.llama(), **options).train().training_loss
    return Finding(abs(loss - math.log(2)) < 1e-4, f"the mean loss of three steps is {loss:.4f}")
