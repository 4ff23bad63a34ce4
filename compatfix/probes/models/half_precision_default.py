"""Train a model from the config of a bfloat16 checkpoint at a usual learning rate, without a dtype and in float32."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, folders, models, training


def probe() -> Finding:
    def update(model: Any) -> Any:
        model.load_state_dict(original.state_dict())
        training.trainer_for(model, data.tokens(8), max_steps=4, learning_rate=2e-5, optim="adamw_torch").train()
        return torch.cat([(new.float() - old).flatten() for new, old in zip(model.parameters(), original.parameters())])

    original = models.llama(hidden_size=64, initializer_range=0.1).bfloat16()
    config = transformers.AutoConfig.from_pretrained(folders.saved(original))
    got = update(transformers.AutoModelForCausalLM.from_config(config))
    wanted = update(transformers.AutoModelForCausalLM.from_config(config, torch_dtype=torch.float32))
    share = (got @ wanted / (wanted @ wanted)).item()
    return Finding(share < 0.8, f"{share:.0%} of the update in float32 is kept")
