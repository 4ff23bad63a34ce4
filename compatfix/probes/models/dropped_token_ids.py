"""Train with a tokenizer that has no bos token."""

from __future__ import annotations

import transformers

from compatfix.core import functions
from compatfix.probes import Finding
from compatfix.probes.kit import data, folders, models, training


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=folders.byte_level_tokenizer()[0])
    takes = functions.parameters(transformers.Trainer.__init__)
    parts = {"processing_class" if "processing_class" in takes else "tokenizer": tokenizer}
    model = models.llama(bos_token_id=1)
    training.trainer_for(model, data.tokens(2), parts=parts, max_steps=1).train()
    ids = [model.config.bos_token_id, model.generation_config.bos_token_id]
    return Finding(ids != [1, 1], f"bos_token_id was 1, and the two configs now have {ids}")
