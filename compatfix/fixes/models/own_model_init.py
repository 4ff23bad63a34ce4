"""transformers 5 runs `_init_weights` after loading, and shields the loaded tensors only from `torch.nn.init`.

Code that writes `module.weight.data.normal_()`, as all of transformers 4 did, reinitializes them. Later releases skip
a custom module that is wholly loaded, but not one that also has a missing tensor or a non-persistent buffer.

Nor does it shield a slice of a loaded tensor, so a few of upstream's own models zero their padding token's embedding.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import OWN_MODEL, Fix, issue
from compatfix.core.protocols import Module, Tensor
from compatfix.core.tensors import is_whole
from compatfix.core.versions import Span

_ID = "own-model-init"


def _initialize(stock: Callable[..., None], model: Module, /, *args: Any, **kwargs: Any) -> None:
    if type(model).__module__.startswith("transformers."):
        return stock(model, *args, **kwargs)
    from compatfix.files.loading.writes import Shield

    with Shield(model) as shield:
        stock(model, *args, **kwargs)
    if shield.restore() or shield.refused:
        messages.acted(
            _ID, f"{type(model).__name__}._init_weights overwrote loaded weights", "they are now kept", CONTRADICTS
        )
    return None


def _zeros(stock: Any, /, tensor: Tensor) -> Tensor:
    if not getattr(getattr(tensor, "_base", None), "_is_hf_initialized", False) or not is_whole(tensor):
        return stock(tensor)
    if tensor.any():
        messages.acted(_ID, "_init_weights would have zeroed the padding token's loaded embedding", "it is now kept")
    return tensor


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="from_pretrained lets _init_weights overwrite the weights that it has just loaded.",
    symptom="No message is printed, and no key is reported missing. The model behaves as if untrained.",
    remedy="While missing tensors are initialized, the loaded ones are read-only.",
    upstream=issue(46620),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["own-model", "own-init"], ["zeroed-padding"]],
    hooks=(
        gate.around("transformers.initialization:zeros_", _zeros, takes=("tensor",)),
        gate.around(
            "transformers.modeling_utils:PreTrainedModel._initialize_missing_keys", _initialize, when=OWN_MODEL
        ),
    ),
    changes_numbers=True,
    only_if="your own or remote model code initializes in place, as in module.weight.data.normal_(), or you load "
    "Funnel, BLT, Chinese-CLIP or Kosmos-2, which lose their padding token's embedding",
)
