"""Load a T5 that has a head of its own, as flan-t5 has, and add tokens."""

from __future__ import annotations

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = {**sizes, "tie_word_embeddings": False}
    made = models.build("T5ForConditionalGeneration", transformers.T5Config(**config))
    tensors = {name: tensor for name, tensor in made.state_dict().items() if "embed_tokens" not in name}
    head = tensors["lm_head.weight"] = torch.randn(16, 8)
    model = type(made).from_pretrained(folders.written(tensors, config))
    model.resize_token_embeddings(20)
    gap = float((model.lm_head.weight.detach()[:16] - head).abs().max())
    return Finding(gap > 0, f"the head's earlier rows moved by {gap:.3g}")
