"""Save a config and a tokenizer, and look for the keys that transformers 4.46 reads."""

from __future__ import annotations

import json
from pathlib import Path

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=folders.byte_level_tokenizer()[0])
    tokenizer.chat_template = "{{ messages }}"
    wanted = (
        (transformers.LlamaConfig(rope_theta=500.0), "config.json", "rope_theta"),
        (tokenizer, "tokenizer_config.json", "chat_template"),
    )
    lost = [key for one, file, key in wanted if key not in json.loads(Path(folders.saved(one), file).read_bytes())]
    return Finding(bool(lost), f"the saved files lack {' and '.join(lost) or 'nothing'}")
