"""Begin DPO with an adapter that is already trained, and look at the first loss."""

from __future__ import annotations

import math

import peft

from compatfix.probes import Finding
from compatfix.probes.kit import models, preferences


def probe() -> Finding:
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(models.llama(), adapter)
    loss = preferences.without_reference(model, max_steps=1, beta=10.0).train().training_loss
    return Finding(abs(loss - math.log(2)) > 1e-3, f"the first loss is {loss:.3f}; at its reference a model has 0.693")
