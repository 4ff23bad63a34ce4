"""Give Trainer a `tokenizer`, and read it back."""

from __future__ import annotations

from compatfix.probes import Finding, crash
from compatfix.probes.kit import models, training


def probe() -> Finding:
    tokenizer, made = object(), []
    error = crash(
        lambda: made.append(training.trainer_for(models.llama(), None, parts={"tokenizer": tokenizer})), "tokenizer"
    )
    if error or made[0].tokenizer is not tokenizer:
        return Finding(True, error or "trainer.tokenizer is another object")
    return Finding(False, "Trainer takes and keeps the tokenizer")
