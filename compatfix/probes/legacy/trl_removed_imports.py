"""Import TRL's DPO trainer."""

from __future__ import annotations

import importlib

from compatfix.probes import Finding, crash


def probe() -> Finding:
    error = crash(lambda: importlib.import_module("trl").DPOTrainer, "top_k_top_p_filtering", "MODEL_FOR_VISION_2_SEQ")
    return Finding(error is not None, error or "DPOTrainer imports")
