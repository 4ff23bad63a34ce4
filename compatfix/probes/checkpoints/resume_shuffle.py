"""Resume in the middle of the second epoch, under length grouping."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training
from compatfix.training.resuming.random_state import numpy_arrays_allowed


def probe() -> Finding:
    rows, options = data.tokens(12), {"num_train_epochs": 2, "per_device_train_batch_size": 4, **scoring.by_length()}
    whole = training.trainer_for(scoring.Echo(), rows, save_strategy="steps", save_steps=4, **options)
    whole.train()
    resumed = training.trainer_for(scoring.Echo(), rows, **options)
    with numpy_arrays_allowed():  # without which some releases have another bug
        resumed.train(f"{whole.args.output_dir}/checkpoint-4")
    seen, wanted = resumed.model.seen, whole.model.seen[16:]
    return Finding(
        seen != wanted, f"the resumed run goes on with examples {seen[:4]}, the uninterrupted run with {wanted[:4]}"
    )
