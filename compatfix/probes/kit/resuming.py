"""A resumed run beside an uninterrupted one."""

from __future__ import annotations

import tempfile
from typing import Any

from compatfix.probes import Finding
from compatfix.probes.kit import models, training


def same_batches(rows: Any, stop: int, **options: Any) -> Finding:
    """Whether a run that resumes after step `stop` trains on the batches that the uninterrupted run does."""
    folder = tempfile.mkdtemp()
    whole = training.record(models.llama(), rows, output_dir=folder, save_strategy="steps", save_steps=stop, **options)
    checkpoint = training.without_rng_state(f"{folder}/checkpoint-{stop}")
    resumed = training.record(models.llama(), rows, resume=checkpoint, **options)
    wanted, seen = ([step.rows for step in steps] for steps in (whole[stop:], resumed))
    if seen == wanted:
        return Finding(False, f"the {len(seen)} resumed steps have the uninterrupted run's examples")
    return Finding(True, f"the resumed run goes on with examples {seen[:1]}, the uninterrupted run with {wanted[:1]}")
