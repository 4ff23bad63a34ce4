"""Mask one of BERT's heads. Either the output changes, or the call is refused."""

from __future__ import annotations

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import data, models


def probe() -> Finding:
    model, ids = models.bert("Model").eval(), data.collate(data.tokens(2))["input_ids"]
    try:
        is_same = torch.equal(model(ids)[0], model(ids, head_mask=torch.tensor([1.0, 0.0]))[0])
    except ValueError as error:
        return Finding(False, f"{type(error).__name__}: {error}")
    return Finding(is_same, f"head_mask {'is ignored' if is_same else 'has its effect'}")
