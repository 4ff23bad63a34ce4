"""Resume in the middle of the second epoch."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, resuming


def probe() -> Finding:
    return resuming.same_batches(data.tokens(10), stop=7, num_train_epochs=2)
