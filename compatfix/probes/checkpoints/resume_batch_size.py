"""Resume after half an epoch with half the batch size, with and without twice the accumulation."""

from __future__ import annotations

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    rows = data.tokens(16)
    whole = training.trainer_for(
        scoring.Echo(), rows, num_train_epochs=1, per_device_train_batch_size=4, save_strategy="steps", save_steps=2
    )
    whole.train()
    checkpoint, left = training.without_rng_state(f"{whole.args.output_dir}/checkpoint-2"), whole.model.seen[8:]

    def fault(steps: int) -> str | None:
        resumed = training.trainer_for(scoring.Echo(), rows, num_train_epochs=1, gradient_accumulation_steps=steps)
        resumed.train(checkpoint)
        return (
            None if resumed.model.seen == left else (f"{len(resumed.model.seen)} examples are trained, and 8 were left")
        )

    return any_of(
        {"half the batch": fault(1), "with twice the accumulation": fault(2)}, "the remaining examples are trained"
    )
