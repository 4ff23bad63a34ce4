"""Merge an adapter that is on a tied head."""

from __future__ import annotations

import peft

from compatfix.probes import Finding
from compatfix.probes.kit import data, models


def probe() -> Finding:
    adapter = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model, ids = peft.get_peft_model(models.llama(tie_word_embeddings=True), adapter), data.tokens(1)[0]["input_ids"]
    before = model(ids[None]).logits
    gap = float((model.merge_and_unload()(ids[None]).logits - before).detach().abs().max())
    return Finding(gap > 1e-4, f"merging moves the logits by {gap:.2g}")
