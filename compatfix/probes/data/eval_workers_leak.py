"""Evaluate three times with one persistent worker, and count the processes."""

from __future__ import annotations

import multiprocessing

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    trainer = training.trainer_for(scoring.Echo(), None, parts={"eval_dataset": data.tokens(2)}, **scoring.WORKERS)
    for _ in range(3):
        trainer.evaluate()
    workers = len(multiprocessing.active_children())
    return Finding(workers > 1, f"workers alive after three evaluations: {workers}")
