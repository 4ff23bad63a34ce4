"""Train a model that keeps count in a non-persistent buffer, save it, and see whether anything names the buffer."""

from __future__ import annotations

import logging
import logging.handlers
from typing import Any

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


class Counting(models.Plain):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("tally", torch.zeros(()), persistent=False)

    def forward(self, input_ids: Any, labels: Any) -> Any:
        self.get_buffer("tally").add_(1)
        return super().forward(input_ids, labels)


def probe() -> Finding:
    heard = logging.handlers.BufferingHandler(10_000)
    for name in ("compatfix", "transformers"):
        logging.getLogger(name).addHandler(heard)
    trainer = training.trainer_for(Counting(), data.tokens(2), max_steps=1)
    trainer.train()
    trainer.save_model()
    told = any("tally" in one.getMessage() for one in heard.buffer)
    return Finding(not told, f"the buffer is left out {'with' if told else 'without'} a warning")
