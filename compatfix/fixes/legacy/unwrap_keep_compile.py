"""Trainer passes `keep_torch_compile` to an `unwrap_model` that does not have it yet."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import CLASH, Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher


def _unwrap_model(
    stock: Any, accelerator: Any, /, model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
) -> Any:
    model = stock(accelerator, model, keep_fp32_wrapper)
    return model if keep_torch_compile else getattr(model, "_orig_mod", model)


def _patch(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module.Accelerator, "unwrap_model", _unwrap_model, takes=("model", "keep_fp32_wrapper"))


FIX = Fix(
    id="unwrap-keep-compile",
    severity="crash",
    summary="Trainer crashes when it unwraps the model.",
    symptom="\"Accelerator.unwrap_model() got an unexpected keyword argument 'keep_torch_compile'\".",
    errors=["got an unexpected keyword argument keep_torch_compile"],
    remedy="unwrap_model accepts keep_torch_compile and honours it.",
    upstream="https://github.com/huggingface/accelerate/pull/3282",
    affects=({"transformers": Span("4.52.0"), "accelerate": Span(fixed="1.3.0")},),
    bites_if=[["always"]],
    hooks=(Hook("accelerate.accelerator", _patch),),
    kind=CLASH,
)
