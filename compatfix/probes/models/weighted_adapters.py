"""Combine one adapter with a weight of 1."""

from __future__ import annotations

from typing import Any

import peft

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, models


def gap(method: str, **options: Any) -> str | None:
    """How far the result is from that adapter."""
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False, **options)
    model, ids = peft.get_peft_model(models.llama(), config).eval(), data.collate(data.tokens(2))["input_ids"]
    wanted = model(ids).logits
    model.add_weighted_adapter(["default"], [1.0], "copy", combination_type=method)
    model.set_adapter("copy")
    error = float(((model(ids).logits - wanted).norm() / wanted.norm()).detach())
    return f"logits off by {error:.0%}" if error > 1e-3 else None


def probe() -> Finding:
    return any_of({"rsLoRA": gap("cat", use_rslora=True), "SVD": gap("svd", lora_alpha=16)}, "it is itself")
