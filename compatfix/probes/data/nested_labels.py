"""Predict a last batch of two rows, whose labels are lists of three and of five boxes."""

from __future__ import annotations

from typing import Any

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import training


class Detector(torch.nn.Linear):
    def __init__(self) -> None:
        super().__init__(1, 1)

    def forward(self, pixel_values: Any, labels: Any) -> Any:
        return {"loss": pixel_values.mean(), "logits": pixel_values}


def collate(counts: list[int]) -> dict[str, Any]:
    boxes = [{"boxes": torch.ones(count, 4)} for count in counts]
    return {"pixel_values": torch.tensor(counts)[:, None].float(), "labels": boxes}


def probe() -> Finding:
    trainer = training.trainer_for(Detector(), None, parts={"data_collator": collate}, per_device_eval_batch_size=4)
    counts = [len(one["boxes"]) for one in trainer.predict([3, 5]).label_ids]
    return Finding(counts != [3, 5], f"images with 3 and 5 boxes are evaluated against {counts}")
