"""Model classes written for transformers 4, as most remote code is. The mechanism is in `legacy/tying.py`."""

from __future__ import annotations

import contextlib
from typing import Any

from compatfix.core.record import OLD_CODE, Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.legacy import tying
from compatfix.legacy.models import evidence
from compatfix.runtime import functions
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher


def _load_weights(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The loader of 5.0 makes every parameter trainable, also one that `__init__` froze."""
    model = {**dict(zip(functions.parameters(stock), args)), **kwargs}["model"]
    is_own = evidence.is_foreign(type(model))
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad} if is_own else ()
    result = stock(*args, **kwargs)
    for name in frozen:
        with contextlib.suppress(AttributeError):  # a quantizer may have replaced its module
            model.get_parameter(name).requires_grad_(False)
    if is_own:
        with fail_safe(FIX.id):
            tying.tie_as_saved(model, (result if hasattr(result, "missing_keys") else result[0]).missing_keys)
    return result


def _patch(patcher: Patcher, module: Any) -> None:
    tying.install(patcher, module)
    patcher.wrap(module.PreTrainedModel, "_load_pretrained_model", _load_weights, takes=("model",))


FIX = Fix(
    id="old-model-classes",
    severity="crash",
    summary="A model that does not call post_init, or has a list as _tied_weights_keys, cannot be loaded or saved.",
    symptom="\"object has no attribute 'all_tied_weights_keys'\", \"'list' object has no attribute 'keys'\", or "
    "\"tie_weights() got an unexpected keyword argument 'recompute_mapping'\".",
    errors=[
        "has no attribute all_tied_weights_keys",
        "list object has no attribute keys",
        "got an unexpected keyword argument recompute_mapping",
    ],
    remedy="The model's output and input embeddings are tied as in transformers 4, and parameters that it freezes stay "
    "frozen.",
    upstream=issue(43883),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    kind=OLD_CODE,
)
