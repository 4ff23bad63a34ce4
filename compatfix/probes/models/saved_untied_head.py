"""Give a tied model a head of its own, save it and load it."""

from __future__ import annotations

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    model = models.llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    lost = folders.changed(model, type(model).from_pretrained(folders.saved(model)))
    return Finding(bool(lost), f"{', '.join(lost) or 'no tensor'} is lost")
