"""Import PEFT."""

from __future__ import annotations

import importlib

from compatfix.probes import Finding, crashes


def probe() -> Finding:
    return crashes(lambda: importlib.import_module("peft"), "HybridCache", "PEFT imports")
