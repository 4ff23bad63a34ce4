"""Load a config whose two spellings of the rotary base disagree."""

from __future__ import annotations

import logging
from logging.handlers import BufferingHandler

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    saved = {
        "model_type": "llama",
        "rope_theta": 700.0,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    }
    logging.getLogger("compatfix").addHandler(heard := BufferingHandler(100))
    transformers.AutoConfig.from_pretrained(folders.written({}, saved))
    is_named = any("700" in one.getMessage() and "500" in one.getMessage() for one in heard.buffer)
    return Finding(not is_named, "both values are named" if is_named else "one value is dropped without a message")
