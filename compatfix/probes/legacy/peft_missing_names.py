"""Train and save a LoRA adapter."""

from __future__ import annotations

from compatfix.probes import Finding, crash
from compatfix.probes.kit import pairs


def probe() -> Finding:
    error = crash(pairs.lora_step, "EncoderDecoderCache", "clear_device_cache", "modeling_layers", "PeftMixedModel")
    return Finding(error is not None, error or "an adapter is trained and saved")
