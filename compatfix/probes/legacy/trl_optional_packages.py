"""Hold what TRL believes about optional packages against what is installed."""

from __future__ import annotations

import importlib
import importlib.util

from compatfix.probes import Finding, any_of


def probe() -> Finding:
    beliefs = importlib.import_module("trl.import_utils")
    faults: dict[str, str | None] = {}
    for package in ("liger_kernel", "unsloth", "mergekit", "vllm_ascend"):
        believed = getattr(beliefs, f"is_{package}_available", lambda: False)()
        faults[package] = "taken for installed" if believed and not importlib.util.find_spec(package) else None
    return any_of(faults, "TRL knows which packages are missing")
