"""Collate a row that ends with the token that also pads."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    core, _ = folders.byte_level_tokenizer()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    label = int(collator([tokenizer("hello</s>")])["labels"][0, -1])
    return Finding(label == -100, f"the label of the text's end is {label}")
