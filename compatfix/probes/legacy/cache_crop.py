"""Crop a cache of five tokens to three."""

from __future__ import annotations

import torch
import transformers

from compatfix.probes import Finding, crash


def probe() -> Finding:
    if not hasattr(transformers.DynamicCache, "crop"):
        return Finding(False, "there is no crop yet")
    cache = transformers.DynamicCache()
    cache.update(torch.ones(1, 1, 5, 2), torch.ones(1, 1, 5, 2), 0)
    failure = crash(lambda: cache.crop(3), "positive value")
    return Finding(bool(failure) or cache.get_seq_length() != 3, failure or f"{cache.get_seq_length()} tokens are left")
