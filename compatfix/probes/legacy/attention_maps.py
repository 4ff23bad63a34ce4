"""Ask a loaded Llama for its attention maps."""

from __future__ import annotations

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, folders, models


def probe() -> Finding:
    folder, ids = folders.saved(models.llama(num_key_value_heads=1)), data.collate(data.tokens(2))["input_ids"]
    mask = torch.ones_like(ids)
    mask[0, -1] = 0  # without padding, 4.39 and 4.40 return maps that are not causal, which is another bug
    maps, wanted = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, **options)(
            ids, mask, output_attentions=True
        ).attentions
        for options in ({}, {"attn_implementation": "eager"})
    )
    are_there = bool(maps) and maps[0] is not None and torch.allclose(maps[0], wanted[0], atol=1e-6)
    return Finding(not are_there, "the maps are those of eager attention" if are_there else "there are no maps")
