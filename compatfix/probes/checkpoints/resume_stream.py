"""Resume in the second pass over a stream."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    rows = data.Stream(data.tokens(6))
    whole = training.trainer_for(scoring.Echo(), rows, max_steps=6, save_strategy="steps", save_steps=4)
    whole.train()
    resumed = training.trainer_for(scoring.Echo(), rows, max_steps=6)
    resumed.train(training.without_rng_state(f"{whole.args.output_dir}/checkpoint-4"))
    seen, wanted = resumed.model.seen, whole.model.seen[8:]
    return Finding(seen != wanted, f"the resumed run goes on with examples {seen}, the uninterrupted run with {wanted}")
