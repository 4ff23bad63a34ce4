"""Freeze a model with the helper that PEFT's first tutorials use."""

from __future__ import annotations

import importlib

from compatfix.probes import Finding, crash
from compatfix.probes.kit import models


def probe() -> Finding:
    peft, model = importlib.import_module("peft"), models.llama()
    error = crash(lambda: peft.prepare_model_for_int8_training(model), "prepare_model_for_int8_training")
    if error or any(weight.requires_grad for weight in model.parameters()):
        return Finding(True, error or "the model is not frozen")
    return Finding(False, "the model is frozen")
