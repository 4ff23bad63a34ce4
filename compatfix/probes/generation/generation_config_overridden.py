"""Ask for greedy search from a model whose default is to sample."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, models


def probe() -> Finding:
    model, prompt = models.llama().eval(), data.collate(data.tokens(2))["input_ids"]
    asked = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0}
    greedy = model.generate(prompt, **asked)
    model.generation_config = transformers.GenerationConfig(do_sample=True, temperature=5.0)
    wrong = int((model.generate(prompt, generation_config=transformers.GenerationConfig(**asked)) != greedy).sum())
    return Finding(wrong > 0, f"{wrong} of 16 tokens are not the greedy ones")
