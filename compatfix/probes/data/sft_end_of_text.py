"""Give SFTTrainer plain texts, and look for eos among the labels."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import pairs


def probe() -> Finding:
    labels = next(iter(pairs.trl_trainer("SFT").get_train_dataloader()))["labels"]
    ends = int((labels == 2).sum())
    return Finding(ends == 0, f"eos is a label in {ends} of 2 examples")
