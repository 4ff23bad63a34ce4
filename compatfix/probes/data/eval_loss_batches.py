"""Evaluate rows with different numbers of labels, singly and together."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    model, rows = models.llama(initializer_range=0.5), data.tokens(4, ragged=True)
    trainers = (training.trainer_for(model, None, per_device_eval_batch_size=size) for size in (1, 4))
    singly, together = (trainer.evaluate(rows)["eval_loss"] for trainer in trainers)
    return Finding(abs(singly - together) > 1e-3, f"eval_loss is {singly:.3f} in batches of 1, {together:.3f} of 4")
