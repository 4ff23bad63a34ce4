"""Load a byte-level tokenizer with Llama's class, as DeepSeek's folders ask for."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    core, folder = folders.byte_level_tokenizer()
    tokenizer = transformers.LlamaTokenizerFast.from_pretrained(folder)
    ids = tokenizer.encode("hello world", add_special_tokens=False)
    return Finding(ids != core.encode("hello world").ids, f"'hello world' comes back as {tokenizer.decode(ids)!r}")
