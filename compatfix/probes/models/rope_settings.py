"""Set each of the two on a config, and read the base off the model's frequencies."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import models


def _wrong_base(name: str, value: Any, wanted: float) -> str | None:
    config = transformers.LlamaConfig(**models.TEXT, rope_theta=4096.0)
    setattr(config, name, value)
    if error := crash(lambda: models.build("LlamaModel", config), "'NoneType'", "rope_theta"):
        return error
    buffers = models.build("LlamaModel", config).named_buffers()
    rates = next(buffer for name, buffer in buffers if name.endswith("inv_freq"))
    base = float(rates[0] / rates[1]) ** len(rates)
    return f"the base is {base:.0f}, not {wanted:.0f}" if abs(base / wanted - 1) > 1e-3 else None


def probe() -> Finding:
    scaling = {"type": "linear", "rope_type": "linear", "factor": 2.0}
    cases = {"rope_scaling": (scaling, 4096.0), "rope_theta": (256.0, 256.0)}
    return any_of({name: _wrong_base(name, *case) for name, case in cases.items()}, "both give the base that was set")
