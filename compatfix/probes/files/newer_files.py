"""Load a config that has its rotary base as transformers 5 spells it."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    saved = {"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}
    config = transformers.AutoConfig.from_pretrained(folders.written({}, saved))
    base = vars(config).get("rope_theta") or config.rope_parameters["rope_theta"]
    return Finding(base != 500, f"a rotary base of 500 is read as {base:g}")
