"""A loaded model has no uninitialised tensor.

From 4.51 `from_pretrained` builds a model without memory, so a parameter that the checkpoint lacks is left to
`_init_weights`. To see whether that reaches it, its first value is NaN for the length of that call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from compatfix import runs
from compatfix.runtime import messages
from compatfix.runtime.protocols import Module, Tensor
from compatfix.runtime.state import process
from compatfix.watch import WATCH
from compatfix.watch.sample import listed


def _is_fresh(weight: Tensor) -> bool:
    plain = type(weight) is torch.nn.Parameter and not weight.is_meta and weight.is_floating_point()
    return plain and weight.numel() > 0 and weight.is_contiguous() and not getattr(weight, "_is_hf_initialized", False)


def initialising(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `_initialize_missing_keys`."""
    from transformers.modeling_utils import is_fsdp_enabled

    # Under FSDP, ranks other than the first are filled in later.
    fresh = [] if is_fsdp_enabled() and not messages.on_main_rank() else list(filter(_is_fresh, model.parameters()))
    firsts = [weight.data.view(-1)[:1] for weight in fresh]
    kept = [first.clone() for first in firsts]
    for first in firsts:
        first.fill_(torch.nan)
    try:
        return stock(model, *args, **kwargs)
    finally:
        untouched = []
        for weight, first, value in zip(fresh, firsts, kept):
            if first.isnan().item() and weight.data_ptr() == first.data_ptr():
                first.copy_(value)
                untouched.append(weakref.ref(weight))
        if untouched:
            process.kept[id(model), WATCH] = untouched


def loading(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `from_pretrained`, at whose end tied tensors have been replaced by their twins."""
    result = stock(*args, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    if runs.kept_for(model, WATCH):
        untouched = {id(reference()) for reference in process.kept.pop((id(model), WATCH))}
        if names := [name for name, weight in model.named_parameters() if id(weight) in untouched]:
            messages.alarm(
                f"{type(model).__name__} was loaded with {len(names)} uninitialised tensors, which hold whatever was "
                f"in memory: {listed(names)}. The checkpoint lacks them, and from_pretrained discards the values that "
                "__init__ gives. Set them in `_init_weights`, or after loading: "
                f'`torch.nn.init.zeros_(model.get_parameter("{names[0]}"))`.'
            )
    return result
