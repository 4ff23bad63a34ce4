"""Merging adds an adapter to its layer's weight in place, and so also to the layer that is tied to it."""

from __future__ import annotations

import sys
from collections import Counter
from functools import partial
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.fixes.guard import deciding
from compatfix.fixes.models import heads, samples
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module

_ID = "merge-tied-head"


def _untie(tuner: Module, layer_class: type, for_good: bool) -> bool:
    """Give each adapted layer whose weight is shared a copy of its own, and tell whether there was one."""
    torch, untied = sys.modules["torch"], False
    # The copy that `modules_to_save` keeps aside is not in use, and trainable tokens are meant for both layers.
    idle = {module.original_module for module in tuner.modules() if "original_module" in module._modules}
    users = Counter(id(one.tensor) for one in samples.held(tuner) if one.module not in idle)
    for layer in [one for one in tuner.modules() if isinstance(one, layer_class)]:
        inner = layer.get_base_layer()
        weight = inner._parameters.get("weight")
        shared = weight is not None and users[id(weight)] > 1 and samples.is_whole(weight)
        if shared and not hasattr(layer, "token_indices") and (for_good or not weight.requires_grad):
            users[id(weight)] -= 1
            inner.weight, untied = torch.nn.Parameter(weight.detach().clone(), weight.requires_grad), True
    return untied


def _say_untied(model: Module) -> None:
    """Or the next `tie_weights` would undo it. In an encoder-decoder the option has other effects, so it stays."""
    config = getattr(model, "config", None)
    if getattr(config, "tie_word_embeddings", False) and not getattr(config, "is_encoder_decoder", False):
        ends = model.get_output_embeddings(), model.get_input_embeddings()
        if all(hasattr(end, "weight") for end in ends) and heads.differ(*(end.weight for end in ends)):
            model.config.tie_word_embeddings = False


def _patch(patcher: Patcher, tuners: Any) -> None:
    seen: set[type] = set()

    def merge(for_good: bool, stock: Any, tuner: Module, /, *args: Any, **kwargs: Any) -> Any:
        untied = False
        with deciding(_ID):
            untied = _untie(tuner, tuners.BaseTunerLayer, for_good)
        result = stock(tuner, *args, **kwargs)
        if untied:
            messages.acted(_ID, "merging changed both of two tied layers", "the adapted one now has its own weight")
            with deciding(_ID):
                if for_good:
                    _say_untied(result)
        return result

    def wrap(cls: type) -> None:
        for owner in set(cls.__mro__) - seen:
            seen.add(owner)
            for name, for_good in (("merge_and_unload", True), ("merge_adapter", False)):
                if name in vars(owner):
                    patcher.wrap(owner, name, partial(merge, for_good))

    def init(stock: Any, tuner: Module, /, *args: Any, **kwargs: Any) -> None:
        wrap(type(tuner))  # each kind of adapter may have methods of its own, and is defined after this module
        stock(tuner, *args, **kwargs)

    for cls in tuners.BaseTuner.__subclasses__():
        wrap(cls)
    patcher.wrap(tuners.BaseTuner, "__init__", init)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="Merging an adapter that is on a tied head also changes the embeddings, and the other way round.",
    symptom="The merged model gives other outputs than the model that was trained.",
    remedy="The adapted layer gets a weight of its own before the merge, and the config says that it is not tied.",
    upstream=issue(30316),
    affects=({"peft": Span("0.10.0")},),
    bites_if=[["adapter", "tied-layer-merged"]],
    hooks=(Hook("peft.tuners.tuners_utils", _patch),),
    changes_numbers=True,
    only_if="the adapter is on lm_head or the embeddings of a model that ties them, and you merge it",
)
