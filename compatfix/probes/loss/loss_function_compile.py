"""Compile a model's loss as one graph, and see whether a deleted model is freed."""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import data, models

_BREAKS = ("_lru_cache_wrapper", "findall", "skipfiles", "marked as skipped", "Logger", "logging")


def compile_fault(model: Any) -> str | None:
    """What stops the model from compiling whole."""
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    return crash(lambda: compiled(**data.collate(data.tokens(2))), *_BREAKS)


def probe() -> Finding:
    if not models.has_shared_losses():
        return Finding(False, "this release has no loss_function")
    model = models.llama()
    model(**data.collate(data.tokens(2)))
    alive = weakref.ref(model)
    del model
    gc.collect()
    faults = {"a deleted model": "stays in memory" if alive() else None}
    unnamed = models.own_model("Own")
    unnamed.loss_type = "ForCausalLM"  # read from 4.48, where an unnamed loss is the bug default-loss-compile
    faults["fullgraph=True"] = compile_fault(models.own_model("OwnForCausalLM")) or compile_fault(unnamed)
    return any_of(faults, "the loss compiles as one graph, and a deleted model is freed")
