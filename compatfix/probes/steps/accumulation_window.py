"""Epochs that four accumulation steps do not divide: is every batch used, and no step overfull?"""

from __future__ import annotations

from typing import Any

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, models, training


def _fault(rows: Any, epoch: int, **options: Any) -> str | None:
    steps = training.record(models.llama(), rows, gradient_accumulation_steps=4, **options)
    sizes = [len(step.batches) for step in steps]
    if max(sizes) > 4:
        return f"steps hold {sizes} batches"
    unseen = epoch - len(set([row for step in steps for row in step.rows][:epoch]))
    return f"{unseen} examples of the first epoch are dropped" if unseen else None


def probe() -> Finding:
    faults = {
        "a dataset": _fault(data.tokens(21), 21, num_train_epochs=2),
        "a stream": _fault(data.Stream(data.tokens(12)), 12, max_steps=3),
    }
    return any_of(faults, "every batch is trained on, at most 4 in a step")
