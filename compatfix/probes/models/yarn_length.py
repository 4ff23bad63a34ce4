"""YaRN's result must not depend on max_position_embeddings."""

from __future__ import annotations

import importlib.util
from typing import Any

from compatfix.probes import Finding
from compatfix.probes.kit import data, models


def logits(length: int) -> Any:
    """Of a Llama with this as its longest position."""
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    model = models.llama(rope_scaling=scaling, max_position_embeddings=length, initializer_range=0.3)
    return model(data.collate(data.tokens(2))["input_ids"]).logits.detach()


def probe() -> Finding:
    if importlib.util.find_spec("transformers.modeling_rope_utils") is None:
        return Finding(False, "this release has no YaRN")
    try:
        gap = float((logits(64) - logits(4096)).abs().max())
    except KeyError as error:
        if "original_max_position_embeddings" not in str(error):
            raise
        return Finding(False, "this release refuses the setting")
    return Finding(gap > 1e-5, f"the logits differ by {gap:.2g}")
