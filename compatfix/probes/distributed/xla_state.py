"""Ask accelerate what it runs on, with XLA's CPU device."""

from __future__ import annotations

from compatfix.probes import Finding


def probe() -> Finding:
    from accelerate import PartialState

    state = PartialState()
    if state.device.type != "xla":
        raise RuntimeError(f"accelerate chose the device {state.device}, not XLA's")
    kind = state.distributed_type.value
    return Finding(kind not in ("XLA", "TPU"), f"distributed type {kind}")
