"""Collate a row whose labels mask its prompt."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=folders.byte_level_tokenizer()[0], pad_token="<s>"
    )
    row = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
    labels = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)([row])["labels"][0].tolist()
    return Finding(labels != [-100, -100, 7], f"the labels [-100, -100, 7] become {labels}")
