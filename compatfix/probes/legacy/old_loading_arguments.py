"""Load a model with keywords of 4.38."""

from __future__ import annotations

import tempfile
from typing import Any

from compatfix.probes import Finding, crash
from compatfix.probes.kit import models


def probe() -> Finding:
    model, loaded = models.llama(), list[Any]()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        old = {"load_in_8bit": False, "use_flash_attention_2": False}
        if error := crash(lambda: loaded.append(type(model).from_pretrained(folder, **old)), "unexpected keyword"):
            return Finding(True, error)
    gap = (loaded[0].lm_head.weight - model.lm_head.weight).abs().max().item()
    return Finding(gap > 0, f"the loaded weights differ by {gap:g}")
