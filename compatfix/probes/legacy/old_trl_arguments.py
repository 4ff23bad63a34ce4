"""Make an SFTTrainer with the keywords of TRL 0.8, and look at a row."""

from __future__ import annotations

from typing import Any

import datasets
import trl

from compatfix.probes import Finding, crash
from compatfix.probes.kit import models, preferences, training


def probe() -> Finding:
    made: list[Any] = []
    old = {"tokenizer": preferences.tokenizer(), "dataset_text_field": "words", "max_seq_length": 3}
    parts = {"args": training.arguments(), "train_dataset": datasets.Dataset.from_dict({"words": ["t4 t5 t6 t7"]})}
    if error := crash(lambda: made.append(trl.SFTTrainer(models.llama(), **parts, **old)), "unexpected keyword"):
        return Finding(True, error)
    row = made[0].train_dataset[0]["input_ids"]
    return Finding(row != [4, 5, 6], f"a text of 4 tokens, limited to 3, becomes {row}")
