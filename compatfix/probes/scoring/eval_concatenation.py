"""Predict twelve batches, and count the rows that are copied to join their results."""

from __future__ import annotations

from typing import Any

from transformers import trainer_pt_utils

from compatfix.core.patching import intercept
from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    copied = []

    def counting(stock: Any, /, first: Any, second: Any, **options: Any) -> Any:
        copied.append(len(first) + len(second))
        return stock(first, second, **options)

    trainer = training.trainer_for(scoring.Echo(), None, per_device_eval_batch_size=2)
    with intercept(trainer_pt_utils, "torch_pad_and_concatenate", counting):
        predicted = trainer.predict(data.tokens(24)).predictions.tolist()
    if predicted != list(range(24)):
        raise RuntimeError(f"the predictions are {predicted}")
    return Finding(
        sum(copied) > 3 * 24, f"{sum(copied)} examples are copied along the way, for three results of 24 examples"
    )
