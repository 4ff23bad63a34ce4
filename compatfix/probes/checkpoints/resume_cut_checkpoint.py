"""Resume from a folder whose last checkpoint was begun and never filled."""

from __future__ import annotations

import os

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    first = training.trainer_for(scoring.Echo(), data.tokens(4), max_steps=1, save_strategy="steps", save_steps=1)
    first.train()
    folder = first.args.output_dir
    training.without_rng_state(f"{folder}/checkpoint-1")
    os.mkdir(f"{folder}/checkpoint-2")
    second = training.trainer_for(scoring.Echo(), data.tokens(4), max_steps=2, output_dir=folder)
    return crashes(lambda: second.train(True), "checkpoint-2", "the run resumes from the whole checkpoint")
