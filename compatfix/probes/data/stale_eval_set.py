"""Evaluate two sets in turn with persistent workers."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    rows = data.tokens(4)
    trainer = training.trainer_for(scoring.Echo(), None, parts={"eval_dataset": rows[:2]}, **scoring.WORKERS)
    trainer.evaluate()
    loss = trainer.evaluate(rows[2:])["eval_loss"]
    return Finding(loss != 2.5, f"the second set, whose loss is 2.5, scores {loss}")
