"""transformers 5 loads a head that differs from the embeddings untied, whatever the config says, and T5's configs
always say tied. Resizing then ties by the config again, which throws the head away.

A layer that the user has just made is still tied, and so is a head whose config they have set to tied.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any
from weakref import WeakSet

from compatfix.core import gate, messages
from compatfix.core.fix import Fix, issue
from compatfix.core.patching import intercept
from compatfix.core.protocols import Module
from compatfix.core.versions import Span
from compatfix.fixes.models import _heads as heads

_ID = "resize-untied-head"

# The models whose config said untied when they were made. If it now says tied, that is the user's wish.
_made_untied: WeakSet[Module] = WeakSet()


def _untied(model: Module) -> list[str]:
    """The weights that the config would tie, but that have values of their own."""
    if model in _made_untied and _says_tied(model):
        return []
    weights = dict(model.named_parameters(remove_duplicate=False))
    pairs = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    apart = (name for name, source in pairs if heads.differ(weights.get(name), weights.get(source)))
    return [name for name in apart if _has_its_weights(model, name)]


def _says_tied(model: Module) -> bool:
    return bool(getattr(model.config, "tie_word_embeddings", True))


def _has_its_weights(model: Module, name: str) -> bool:
    """False for a layer that the user has just made, and that waits to be tied."""
    untied_by_loading = name not in getattr(model, "all_tied_weights_keys", [name])
    return untied_by_loading or getattr(model.get_submodule(name.rpartition(".")[0]), "_is_hf_initialized", False)


def _resize(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    untied = _untied(model)

    def still_tied(mapping: Any, *args: Any, **kwargs: Any) -> dict[str, str]:
        pairs = mapping(*args, **kwargs)
        if kept := [name for name in untied if name in pairs]:
            messages.acted(
                _ID, f"resizing would have overwritten {', '.join(kept)} with the embeddings", "it now keeps its values"
            )
        return {name: source for name, source in pairs.items() if name not in untied}

    with intercept(model, "get_expanded_tied_weights_keys", still_tied, _ID) if untied else nullcontext():
        return stock(model, *args, **kwargs)


def _tie(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs:  # as in loading and in `post_init`
        if not _says_tied(model):
            _made_untied.add(model)
        return stock(model, *args, **kwargs)
    if "get_expanded_tied_weights_keys" in vars(model):  # `_resize` is at work
        return stock(model)
    # A bare call may be meant to tie, so it is carried out, but not silently.
    loaded_apart = [name for name in _untied(model) if name not in getattr(model, "all_tied_weights_keys", [name])]
    result = stock(model)
    if replaced := [name for name in loaded_apart if name not in _untied(model)]:
        messages.say_once(
            f"tie_weights() replaces {', '.join(replaced)}, which had other values than the embeddings. To keep them, "
            "set model.config.tie_word_embeddings = False after loading."
        )
    return result


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="resize_token_embeddings overwrites an untied head with the embeddings.",
    symptom="No message is printed. After tokens are added, the loss is hundreds of times higher.",
    remedy="A head that differs from the embeddings is resized and kept. tie_weights() still ties it, with a warning.",
    upstream=issue(48154),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["own-head", "resized"]],
    hooks=(
        gate.around("transformers.modeling_utils:PreTrainedModel.resize_token_embeddings", _resize),
        gate.around("transformers.modeling_utils:PreTrainedModel.tie_weights", _tie, takes=("recompute_mapping",)),
    ),
    changes_numbers=True,
    only_if="you resize flan-t5, mT5 or another model whose config says tied although its head has its own weights",
)
