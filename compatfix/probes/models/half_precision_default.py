"""Fine-tune a bfloat16 checkpoint at a usual learning rate, without a dtype and in float32."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, folders, models, training


def probe() -> Finding:
    def update(**options: Any) -> Any:
        model = transformers.LlamaForCausalLM.from_pretrained(folder, **options)
        before = model.lm_head.weight.detach().float().clone()
        training.trainer_for(model, data.tokens(8), max_steps=2, learning_rate=2e-5, optim="adamw_torch").train()
        return model.lm_head.weight.detach().float() - before

    folder = folders.saved(models.llama().bfloat16())
    wanted = update(torch_dtype=torch.float32)
    error = float((update() - wanted).norm() / wanted.norm())
    return Finding(error > 0.01, f"the update is {error:.0%} off that in float32")
