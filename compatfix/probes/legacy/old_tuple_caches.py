"""Give Llama the keys and values of a prompt as tuples, and compare the next logits with those of the whole text."""

from __future__ import annotations

from typing import Any

import torch

from compatfix.probes import Finding, crash
from compatfix.probes.kit import models


def probe() -> Finding:
    model, ids, last = models.llama().eval(), torch.tensor([[5, 9, 3, 4]]), list[Any]()
    cache = tuple((layer[0], layer[1]) for layer in model(ids[:, :3], use_cache=True).past_key_values)
    inputs = {"input_ids": ids[:, 3:], "past_key_values": cache, "use_cache": True}
    if error := crash(lambda: last.append(model(**inputs).logits[:, -1]), "'tuple' object", "`Cache` object"):
        return Finding(True, error)
    gap = (last[0] - model(ids).logits[:, -1]).abs().max().item()
    return Finding(gap > 1e-4, f"the logits differ by {gap:.1g}")
