"""Resume from a checkpoint that names another release, with a newer key and an optimizer of another layout."""

from __future__ import annotations

import json
from pathlib import Path

from compatfix.probes import Finding, crash
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    first = training.trainer_for(models.llama(), data.tokens(4), max_steps=1, save_strategy="steps", save_steps=1)
    first.train()
    folder = training.without_rng_state(f"{first.args.output_dir}/checkpoint-1")
    for name, more in (
        ("config.json", {"transformers_version": "9.1.0"}),
        ("trainer_state.json", {"best_global_step": 1}),
    ):
        (file := Path(folder, name)).write_text(json.dumps({**json.loads(file.read_bytes()), **more}))
    model = models.llama()
    model.lm_head.requires_grad_(False)
    second = training.trainer_for(model, data.tokens(4), max_steps=2)
    error = crash(lambda: second.train(folder), "best_global_step", "parameter group", "optimizer's state")
    return Finding("9.1.0" not in str(error), error or "the optimizer's state was taken")
