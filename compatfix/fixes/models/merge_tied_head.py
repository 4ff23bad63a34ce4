"""Merging adds an adapter to its layer's weight in place, and so also to the layer that is tied to it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from compatfix.core import messages, tensors
from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.patching import Patcher, intercept
from compatfix.core.protocols import Module
from compatfix.core.versions import Span
from compatfix.fixes.models import _heads as heads

_ID = "merge-tied-head"


def _tied(tuner: Module, layer_class: type, for_good: bool) -> Iterator[tuple[Module, list[tensors.Held]]]:
    """Each adapted layer whose weight is shared, with the other places that hold it."""
    modules = tensors.modules_of(tuner)
    # The copy that `modules_to_save` keeps aside is not in use, and trainable tokens are meant for both layers.
    idle = {module.original_module for module in modules if "original_module" in module._modules}
    users: dict[int, list[tensors.Held]] = {}
    for module in (module for module in modules if (module._parameters or module._buffers) and module not in idle):
        for held in tensors.own(module):
            users.setdefault(id(held.tensor), []).append(held)
    for layer in [module for module in modules if "base_layer" in module._modules and isinstance(module, layer_class)]:
        inner = layer.get_base_layer()
        weight = inner._parameters.get("weight")
        others = [held for held in users.get(id(weight), ()) if held.module is not inner]
        shared = others and tensors.is_whole(weight)
        if shared and not hasattr(layer, "token_indices") and (for_good or not weight.requires_grad):
            yield layer, others


def _merge_apart(
    inner: Any, others: list[tensors.Held], untied: list[Module], stock: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """One layer's merge. If it changes what the others hold, they get that back, and the layer keeps the result."""
    torch, weight = sys.modules["torch"], inner.weight
    if not any(getattr(one.module, one.name) is weight for one in others):
        return stock(*args, **kwargs)
    before = weight.detach().clone()
    result = stock(*args, **kwargs)
    if inner.weight is weight and not torch.equal(weight, before.to(weight)):
        inner.weight, weight.data = torch.nn.Parameter(weight.data, weight.requires_grad), before
        untied.append(inner)
    return result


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
        untied: list[Module] = []
        with ExitStack() as stack:
            for layer, others in _tied(tuner, tuners.BaseTunerLayer, for_good):
                apart = partial(_merge_apart, layer.get_base_layer(), others, untied)
                stack.enter_context(intercept(layer, "merge", apart, _ID))
            result = stock(tuner, *args, **kwargs)
        if untied:
            messages.acted(
                _ID,
                "merging the adapter would have changed both of two tied layers",
                "the adapted one now has its own weight",
            )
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
    remedy="The adapted layer gets a weight of its own, and the config says that it is not tied.",
    upstream=issue(30316),
    affects=({"peft": Span("0.10.0")},),
    bites_if=[["adapter", "tied-layer-merged"]],
    hooks=(Hook("peft.tuners.tuners_utils", _patch),),
    changes_numbers=True,
    only_if="the adapter is on lm_head or the embeddings of a model that ties them, and you merge it",
)
