"""Train and save a plain module, which Trainer unwraps to look at."""

from __future__ import annotations

from typing import Any

import torch

from . import Finding, crashes
from .kit import data, training


class _Plain(torch.nn.Embedding):
    def forward(self, input_ids: Any, labels: Any) -> Any:
        return {"loss": super().forward(input_ids).mean()}


def _train_and_save() -> None:
    trainer = training.trainer_for(_Plain(data.WORDS, 2), data.tokens(2), max_steps=1)
    trainer.train()
    trainer.save_model()


def probe() -> Finding:
    return crashes(_train_and_save, "keep_torch_compile", "the model is trained and saved")
