"""Summarize with a tiny T5."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=folders.byte_level_tokenizer()[0], pad_token="<unk>"
    )
    config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=8, d_ff=8, d_kv=4, num_layers=1, decoder_start_token_id=0
    )
    model = models.build("T5ForConditionalGeneration", config)

    def summarize() -> str:
        return str(
            transformers.pipeline("summarization", model=model, tokenizer=tokenizer)("hello", max_new_tokens=2)[0][
                "summary_text"
            ]
        )

    return crashes(summarize, "task summarization", "it gives a summary")
