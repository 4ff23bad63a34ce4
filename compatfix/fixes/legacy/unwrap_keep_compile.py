"""Trainer passes `keep_torch_compile` to an `unwrap_model` that does not have it yet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import CLASH, Fix
from compatfix.core.protocols import Module
from compatfix.core.versions import Span


def _unwrap_model(
    stock: Callable[..., Module], /, *args: Any, keep_torch_compile: bool | None = None, **kwargs: Any
) -> Module:
    model = stock(*args, **kwargs)
    if keep_torch_compile is not None:
        messages.helped(FIX.id, RAISES)
    return getattr(model, "_orig_mod", model) if keep_torch_compile is False else model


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
    hooks=(gate.around("accelerate.accelerator:Accelerator.unwrap_model", _unwrap_model),),
    kind=CLASH,
)
