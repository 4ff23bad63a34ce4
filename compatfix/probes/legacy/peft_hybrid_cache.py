"""Import PEFT, and see whether the cache that it would make is one."""

from __future__ import annotations

import importlib
import sys

import transformers

from compatfix.probes import Finding, crashes


def probe() -> Finding:
    imported = crashes(lambda: importlib.import_module("peft"), "HybridCache", "PEFT imports")
    cache = getattr(sys.modules.get("peft.peft_model"), "HybridCache", transformers.Cache)
    return imported if issubclass(cache, transformers.Cache) else Finding(True, "PEFT's HybridCache is a placeholder")
