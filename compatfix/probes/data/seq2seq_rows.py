"""Predict three rows with Seq2SeqTrainer on two ranks."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, ranks, scoring, training


def trainer(model: Any, **options: Any) -> Any:
    arguments = training.arguments(cls=transformers.Seq2SeqTrainingArguments, **options)
    return transformers.Seq2SeqTrainer(model, arguments, data.collate)


def _predicted() -> list[float]:
    return list(trainer(scoring.Echo(), per_device_eval_batch_size=2).predict(data.tokens(3)).predictions.tolist())


def probe() -> Finding:
    rows = ranks.on_two_ranks(_predicted)
    return Finding(rows != [0, 1, 2], f"of 3 examples, {len(rows)} are predicted")
