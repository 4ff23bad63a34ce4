"""Resume DPO without a reference model, and compare what it has precomputed with the first run's."""

from __future__ import annotations

from functools import partial
from typing import Any

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models, preferences, training


def _reference(trainer: Any) -> float:
    return float(sum(value for name, value in trainer.train_dataset[0].items() if name.endswith("_logps")))


def probe() -> Finding:
    options = {"precompute_ref_log_probs": True, "learning_rate": 0.05}
    model = models.llama()
    load = partial(type(model).from_pretrained, folders.saved(model))  # TRL 0.29 loads a reference from there
    first = preferences.without_reference(load(), max_steps=1, save_strategy="steps", save_steps=1, **options)
    first.train()
    resumed = preferences.without_reference(load(), max_steps=2, **options)
    resumed.train(training.without_rng_state(f"{first.args.output_dir}/checkpoint-1"))
    before, after = _reference(first), _reference(resumed)
    return Finding(
        abs(before - after) > 1e-4, f"an example's reference is {before:.3f}, and {after:.3f} after the resume"
    )
