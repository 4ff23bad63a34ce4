"""Train and save a plain module, which Trainer unwraps to look at."""

from __future__ import annotations

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, models, training


def _train_and_save() -> None:
    trainer = training.trainer_for(models.Plain(), data.tokens(2), max_steps=1)
    trainer.train()
    trainer.save_model()


def probe() -> Finding:
    return crashes(_train_and_save, "keep_torch_compile", "the model is trained and saved")
