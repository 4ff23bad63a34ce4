"""Run the multimodal Gemma 3 on text, in training mode."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, models


def probe() -> Finding:
    if not hasattr(transformers, "Gemma3Config"):
        return Finding(False, "this release has no Gemma 3")
    parts = {"text_config": {**models.TEXT, "head_dim": 8, "use_cache": False}, "vision_config": dict(models.IMAGE)}
    model = models.build("Gemma3ForConditionalGeneration", transformers.Gemma3Config(**parts, mm_tokens_per_image=4))
    ids = data.collate(data.tokens(2))["input_ids"]
    return crashes(lambda: model.train()(input_ids=ids, use_cache=False), "is required as a model input", "it trains")
