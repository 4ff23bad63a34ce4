"""Generate with a tuned prompt, and compare with greedy search by forward passes."""

from __future__ import annotations

import peft
import torch

from compatfix.probes import Finding
from compatfix.probes.kit import models


def probe() -> Finding:
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(models.llama(initializer_range=0.5), settings).eval()
    wanted = prompt = torch.tensor([[5, 9, 14]])
    for _ in range(5):
        wanted = torch.cat([wanted, model(input_ids=wanted).logits[:, -1:].argmax(-1)], 1)
    try:
        made = model.generate(
            input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=5, eos_token_id=-1, use_cache=True
        )
    except ValueError as error:
        if "past_key_values" not in str(error):
            raise
        return Finding(True, str(error))
    return Finding(not torch.equal(made, wanted), f"{(made != wanted).sum()} of 5 tokens differ")
