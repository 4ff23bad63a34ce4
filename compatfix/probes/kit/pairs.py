"""One step of training with whichever TRL or PEFT is installed, called in the form of its own time."""

from __future__ import annotations

import copy
from typing import Any

from compatfix.core import functions


def trl_trainer(method: str) -> Any:
    """The trainer for "SFT" or "DPO", set to take one step."""
    import datasets
    import trl

    from compatfix.probes.kit import models, preferences, training

    cls = getattr(trl, f"{method}Trainer")
    if hasattr(trl, f"{method}Config"):
        return preferences.trainer_for(method, max_steps=1)
    model, row = models.llama(), {"text": "t4 t5 t6", "prompt": "t4", "chosen": " t5", "rejected": " t6"}
    parts: dict[str, Any] = {"dataset_text_field": "text", "ref_model": copy.deepcopy(model), "max_seq_length": 8}
    parts = {name: value for name, value in parts.items() if name in functions.signature(cls.__init__).parameters}
    arguments = training.arguments(max_steps=1, remove_unused_columns=method == "SFT")
    rows = datasets.Dataset.from_list([row] * 2)
    return cls(model=model, args=arguments, train_dataset=rows, tokenizer=preferences.tokenizer(), **parts)


def lora_step() -> None:
    """One step of Trainer on a LoRA adapter, which is then saved."""
    import peft

    from compatfix.probes.kit import data, models, training

    model = peft.get_peft_model(models.llama(), peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    trainer = training.trainer_for(model, data.tokens(2), max_steps=1)
    trainer.train()
    trainer.save_model()


STEPS = {
    "trl": {"SFT": lambda: trl_trainer("SFT").train(), "DPO": lambda: trl_trainer("DPO").train()},
    "peft": {"LoRA": lora_step},
}
