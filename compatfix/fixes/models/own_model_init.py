"""transformers 5 runs `_init_weights` after loading, and shields the loaded tensors only from `torch.nn.init`.

Code that writes `module.weight.data.normal_()`, as all of transformers 4 did, reinitializes them. Later releases skip
a custom module that is wholly loaded, but not one that also has a missing tensor or a non-persistent buffer.

Nor does it shield a slice of a loaded tensor, so a few of upstream's own models zero their padding token's embedding.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module, Tensor
from compatfix.runtime.tensors import is_whole

_ID = "own-model-init"


def _initialize(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    if type(model).__module__.startswith("transformers."):
        return stock(model, *args, **kwargs)
    from compatfix.loading.writes import Shield

    shield = None
    with ExitStack() as stack:
        with fail_safe(_ID):
            shield = stack.enter_context(Shield(model))
        result = stock(model, *args, **kwargs)
    with fail_safe(_ID):
        if shield is not None and (shield.restore() or shield.refused):
            messages.acted(_ID, f"{type(model).__name__}._init_weights overwrote loaded weights", "they are now kept")
    return result


def _zeros(stock: Any, /, tensor: Tensor) -> Tensor:
    if not getattr(getattr(tensor, "_base", None), "_is_hf_initialized", False) or not is_whole(tensor):
        return stock(tensor)
    if tensor.any():
        messages.acted(_ID, "_init_weights would have zeroed the padding token's loaded embedding", "it is now kept")
    return tensor


def _patch_initialization(patcher: Patcher, initialization: Any) -> None:
    patcher.wrap(initialization, "zeros_", _zeros, takes=("tensor",))


def _patch(patcher: Patcher, modeling: Any) -> None:
    patcher.wrap(modeling.PreTrainedModel, "_initialize_missing_keys", _initialize)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="from_pretrained lets _init_weights overwrite the weights that it has just loaded.",
    symptom="No message is printed, and no key is reported missing. The model behaves as if untrained.",
    remedy="While missing tensors are initialized, the loaded ones are read-only.",
    upstream=issue(46620),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["own-model", "own-init"], ["zeroed-padding"]],
    hooks=(Hook("transformers.modeling_utils", _patch), Hook("transformers.initialization", _patch_initialization)),
    changes_numbers=True,
    only_if="your own or remote model code initializes in place, as in module.weight.data.normal_(), or you load "
    "Funnel, BLT, Chinese-CLIP or Kosmos-2, which lose their padding token's embedding",
)
