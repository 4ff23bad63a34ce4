"""Save a checkpoint and resume from it."""

from __future__ import annotations

import os

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    first = training.trainer_for(models.llama(), data.tokens(4), max_steps=1, save_strategy="steps", save_steps=1)
    first.train()
    second = training.trainer_for(models.llama(), data.tokens(4), max_steps=2)
    checkpoint = f"{first.args.output_dir}/checkpoint-1"
    os.remove(f"{checkpoint}/optimizer.pt")  # from 4.52, upstream refuses it on torch below 2.6
    return crashes(lambda: second.train(checkpoint), "Weights only load failed", "the run resumes")
