"""Evaluate a classifier under an adapter that has no task type."""

from __future__ import annotations

import peft

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    model = peft.get_peft_model(models.bert("ForSequenceClassification"), peft.LoraConfig(target_modules=["query"]))
    missing = "eval_loss" not in training.trainer_for(model, None).evaluate(data.classes(2))
    return Finding(missing, f"there is {'no' if missing else 'an'} eval_loss")
