"""Compile a model whose class name does not tell its loss as one graph."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import models
from compatfix.probes.loss.loss_function_compile import compile_fault


def probe() -> Finding:
    model = models.own_model("Own")
    if not hasattr(model, "loss_type"):
        return Finding(False, "this release's models have no loss_type")
    assert callable(model.loss_function)
    fault = compile_fault(model)
    return Finding(bool(fault), fault or "the loss compiles as one graph")
