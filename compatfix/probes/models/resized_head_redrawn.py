"""Resize a model, and call post_init."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, models


def probe() -> Finding:
    model = models.llama()
    head = model.lm_head.weight.detach().clone()
    model.resize_token_embeddings(data.WORDS + 2)
    model.post_init()
    gap = float((model.lm_head.weight.detach()[: data.WORDS] - head).abs().max())
    return Finding(gap > 0, f"the head's earlier rows moved by {gap:.3g}")
