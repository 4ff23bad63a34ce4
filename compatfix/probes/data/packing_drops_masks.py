"""Pack prompts with their completions, and count the prompts' tokens among the labels."""

from __future__ import annotations

import datasets
import trl

from compatfix.probes import Finding
from compatfix.probes.kit import models, preferences, training


def probe() -> Finding:
    if "completion_only_loss" not in trl.SFTConfig.__dataclass_fields__:
        return Finding(False, "this release masks no prompt")
    options = {"packing": True, "completion_only_loss": True, "max_length": 16, "bf16": False}
    rows = datasets.Dataset.from_list([{"prompt": "t4 t4 t4", "completion": " t5 t6"}] * 4)
    arguments = training.arguments(cls=trl.SFTConfig, **options)
    trainer = trl.SFTTrainer(models.llama(), arguments, train_dataset=rows, processing_class=preferences.tokenizer())
    labels = next(iter(trainer.get_train_dataloader()))["labels"]
    prompts, completions = int((labels == 4).sum()), int((labels == 5).sum())
    return Finding(prompts > 0 or completions == 0, f"{prompts} tokens of the prompts are trained on")
