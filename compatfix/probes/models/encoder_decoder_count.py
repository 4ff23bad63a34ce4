"""Train a ViT with a BERT decoder for one step."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, models, training


def captioner() -> Any:
    """The model."""
    decoder = models.bert("LMHeadModel", is_decoder=True, add_cross_attention=True)
    model = transformers.VisionEncoderDecoderModel(encoder=models.vit().vit, decoder=decoder)
    model.config.decoder_start_token_id, model.config.pad_token_id = 1, 0
    return model


def probe() -> Finding:
    rows = [{"pixel_values": torch.randn(3, 8, 8), "labels": row["labels"]} for row in data.tokens(2)]
    return crashes(training.trainer_for(captioner(), rows, max_steps=1).train, "'num_items_in_batch'", "it trains")
