"""Four accumulated micro-batches against the same rows as one batch in plain PyTorch."""

from __future__ import annotations

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, models
from compatfix.probes.kit.training import against_one_batch, next_token, same_position


def probe() -> Finding:
    ragged = data.tokens(8, ragged=True, prompt=1)
    cases = {
        "Llama": (models.llama(), ragged, next_token),
        "BERT classifier": (models.bert("ForSequenceClassification"), data.classes(8), same_position),
        "BERT masked LM": (models.bert("ForMaskedLM"), ragged, same_position),
    }
    faults = {name: against_one_batch(*case, gradient_accumulation_steps=4) for name, case in cases.items()}
    return any_of(faults, "gradient and logged loss x1.000 for three models")
