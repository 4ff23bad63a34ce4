"""Predict each row's number under length grouping."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    predicted = training.trainer_for(scoring.Echo(), None, **scoring.by_length()).predict(data.tokens(12)).predictions
    wrong = sum(number != place for place, number in enumerate(predicted.tolist()))
    return Finding(wrong > 0, f"{wrong} of 12 predictions belong to another example")
