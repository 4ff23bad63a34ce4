"""Call a pipeline with max_length."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=folders.byte_level_tokenizer()[0],
        pad_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )
    model = models.llama(vocab_size=len(tokenizer), eos_token_id=None, use_cache=True)
    generator = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    (result,) = generator("hello", max_length=12, do_sample=False, return_tensors=True)
    return Finding(
        len(result["generated_token_ids"]) != 12, f"max_length=12 gives {len(result['generated_token_ids'])} tokens"
    )
