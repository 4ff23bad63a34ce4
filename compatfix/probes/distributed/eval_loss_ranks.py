"""The eval loss on two ranks against plain PyTorch."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, models, ranks, training


def _fault(model: Any, rows: list[data.Row], objective: training.Objective) -> str | None:
    wanted = objective(model, data.collate(rows)).item()
    option = {"average_tokens_across_devices": True}
    known: Any = {name: value for name, value in option.items() if hasattr(transformers.TrainingArguments, name)}
    trainer = training.trainer_for(model, None, per_device_eval_batch_size=2, **known)
    ratio = trainer.evaluate(rows)["eval_loss"] / wanted
    return f"eval loss x{ratio:.3f}" if abs(ratio - 1) > 1e-3 else None


def _faults() -> dict[str, str | None]:
    return {
        "Llama": _fault(models.llama(), data.tokens(4, prompt=1), training.next_token),
        "Llama classifier": _fault(models.llama("ForSequenceClassification"), data.classes(4), training.same_position),
    }


def probe() -> Finding:
    return any_of(ranks.on_two_ranks(_faults), "eval loss x1.000")
