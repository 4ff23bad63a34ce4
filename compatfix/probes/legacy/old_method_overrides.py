"""Train with overrides of `log` and `_get_train_sampler` that have the signatures of 4.45."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, models, training


class Old(transformers.Trainer):
    def log(self, logs: Any) -> None:
        super().log(logs)

    def _get_train_sampler(self) -> Any:
        return super()._get_train_sampler()


def probe() -> Finding:
    trainer = training.trainer_for(models.llama(), data.tokens(2), Old, max_steps=1)
    return crashes(trainer.train, "positional argument", "both overrides run")
