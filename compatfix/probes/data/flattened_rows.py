"""Predict a row alone, and flattened behind another."""

from __future__ import annotations

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    if not hasattr(transformers, "DataCollatorWithFlattening"):
        return Finding(False, "this release does not flatten")
    collate = transformers.DataCollatorWithFlattening()
    model = training.trainer_for(models.llama(use_cache=True), None, parts={"data_collator": collate}).model
    rows = [{"input_ids": row["input_ids"].tolist()} for row in data.tokens(2)]
    with torch.no_grad():
        alone, behind = (model(**collate(some)).logits[0, -data.WIDTH :] for some in (rows[1:], rows))
    gap = float((alone - behind).abs().max())
    return Finding(gap > 1e-4, f"the preceding sequence changes a sequence's logits by {gap:.2g}")
