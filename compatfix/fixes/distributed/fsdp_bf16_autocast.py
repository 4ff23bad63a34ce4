"""Under FSDP, accelerate asks for autocast without naming bf16, and CUDA's default is fp16.

0.22.0 leaves the model's forward pass without autocast instead.
"""

from __future__ import annotations

import sys
from types import MethodType
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import CONTRADICTS, Call
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in

_FUNCTION = "get_mixed_precision_context_manager"


def _context(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch

    context, state = stock(*args, **kwargs), sys.modules["accelerate.state"].AcceleratorState()
    if isinstance(context, torch.autocast) and state.mixed_precision == "bf16" and state.distributed_type == "FSDP":
        enabled = getattr(Call(stock, args, kwargs)["autocast_kwargs"], "enabled", True)
        messages.acted(FIX.id, proof=CONTRADICTS)
        return torch.autocast(state.device.type, torch.bfloat16, enabled, cache_enabled=context._cache_enabled)
    return context


def _patch(patcher: Patcher, module: Any) -> None:
    def prepare_model(stock: Any, accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
        fsdp = accelerator.distributed_type == "FSDP"
        if fsdp and accelerator.native_amp and not hasattr(model, "_original_forward"):
            forward = model._original_forward = model.forward
            autocast = getattr(module, _FUNCTION)(True, accelerator.autocast_handler)
            if hasattr(forward, "__func__"):
                model.forward = MethodType(module.convert_outputs_to_fp32(autocast(forward.__func__)), model)
            else:
                model.forward = module.convert_outputs_to_fp32(autocast(forward))
        return stock(accelerator, model, *args, **kwargs)

    patcher.wrap(module, _FUNCTION, _context, imported_in=("accelerate", "transformers"))
    if loaded_in("accelerate", Span("0.22.0", "0.23.0")):
        patcher.wrap(module.Accelerator, "prepare_model", prepare_model, takes=("model",))


FIX = Fix(
    id="fsdp-bf16-autocast",
    severity="wrong-training",
    summary="FSDP with bf16 runs in fp16, so the loss overflows to NaN, which Trainer logs as 0.0.",
    symptom="On 0.23.0 the logged loss is 0.0 from the first step. 0.22.0 runs the forward pass with no autocast at "
    "all. In these and earlier releases accelerator.autocast() has the wrong dtype.",
    remedy="The forward pass and accelerator.autocast() use bf16.",
    upstream=source("accelerate", "0.23.0", "utils/modeling.py"),
    affects=({"accelerate": Span("0.20.3", "0.24.0")},),
    bites_if=[["fsdp", "bf16"]],
    hooks=(Hook("accelerate.accelerator", _patch),),
    stand_in="FSDP on two gloo ranks, with the CPU's autocast default set to fp16 as on CUDA",
    changes_numbers=True,
)
