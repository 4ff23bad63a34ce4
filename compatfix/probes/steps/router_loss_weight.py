"""How much of the router's loss ends up in a step of four micro-batches."""

from __future__ import annotations

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    rows = data.tokens(8, prompt=1)
    plain, routed = (models.mixtral(output_router_logits=True, router_aux_loss_coef=coef) for coef in (0.0, 1.0))
    without, step = (
        training.record(one, rows, gradient_accumulation_steps=4, max_steps=1)[0] for one in (plain, routed)
    )
    with torch.no_grad():
        own = [routed(**data.collate([rows[number] for number in batch])).aux_loss for batch in step.batches]
    weight = (step.loss - without.loss) / float(sum(own) / len(own))
    return Finding(abs(weight - 1) > 0.01, f"router_aux_loss_coef=1 acts as {weight:.2f}")
