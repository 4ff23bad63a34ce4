"""Tied weights for a model class of transformers 4, which tied the output embeddings to the input embeddings."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Callable
from typing import Any

from compatfix.core.versions import Span, loaded_in
from compatfix.legacy.models import configs, evidence
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module

_FIX_ID, _ALL = "old-model-classes", "all_tied_weights_keys"
_SHARED = "_shared_weights_keys"  # what the model shares by itself, whatever its config says
_IGNORED = ("_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_load_missing")


def _embeddings(model: Module) -> dict[str, str]:
    """The name of the output embeddings' weight, mapped to that of the input embeddings'."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        ends = model.get_output_embeddings(), model.get_input_embeddings()
        names = {module: name for name, module in model.named_modules()}
        if (
            ends[0] is not ends[1]
            and all(end in names for end in ends)
            and ends[0].weight.shape == ends[1].weight.shape
        ):
            return {f"{names[ends[0]]}.weight": f"{names[ends[1]]}.weight"}
    return {}


def _shared(model: Module, patterns: list[str]) -> dict[str, str]:
    """The listed parameters that the model shares by itself, each mapped to a name of it that is not listed."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    listed = [name for name in weights if any(re.search(pattern, name) for pattern in patterns)]
    sources = {id(weight): name for name, weight in weights.items() if name not in listed}
    return {name: sources[id(weights[name])] for name in listed if id(weights[name]) in sources}


def _tied_by_hooks(model: Module) -> list[str]:
    """Run the `_tie_weights` of its modules, as transformers 4 did. Returns patterns for what they replace."""
    before = dict(model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        if evidence.owner(type(module), "_tie_weights"):
            module._tie_weights()
    after = model.named_parameters(remove_duplicate=False)
    return [f"^{re.escape(name)}$" for name, weight in after if before.get(name) is not weight]


def _as_mapping(model: Any, reason: str) -> None:
    """Give this one model the mapping that upstream wants. It is plain data, so a pickle of it needs no compatfix."""
    config = getattr(model, "config", None)
    tied = _embeddings(model) if getattr(config, "tie_word_embeddings", True) else {}
    if tied and config is not None:
        config.tie_word_embeddings = True  # which was the default, and so is missing from old files
        configs.keep(config, "tie_word_embeddings")
    shared = _shared(model, [*(model._tied_weights_keys or ()), *_tied_by_hooks(model)])
    vars(model).update({_SHARED: shared, "_tied_weights_keys": {**shared, **tied}})
    messages.acted(_FIX_ID)
    messages.say_once(f"{type(model).__name__} {reason}, so compatfix ties its weights as transformers 4 did.")


def _convert_list(model: Any) -> None:
    # Saving asks every module, and a module's failed lookup is slow.
    keys = vars(model).get("_tied_weights_keys", getattr(type(model), "_tied_weights_keys", None))
    if isinstance(getattr(model, "_tied_weights_keys", None) if isinstance(keys, property) else keys, (list, tuple)):
        _as_mapping(model, "has a list as _tied_weights_keys")


class _WithoutPostInit:
    """What `post_init` would have set, for a model that never called it. An instance's own attribute comes first."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if loaded_in("transformers", Span("5.9.0")):
            vars(model).update({name: set(getattr(model, name) or ()) for name in _IGNORED})
        if model._tied_weights_keys is None:
            _as_mapping(model, "does not call post_init")
        return vars(model).setdefault(_ALL, model.get_expanded_tied_weights_keys(all_submodels=True))


def _expanded(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    _convert_list(model)
    if model._tied_weights_keys is None and _ties_without_saying(model):
        _as_mapping(model, "has no _tied_weights_keys")
    return {**vars(model).get(_SHARED, {}), **stock(model, *args, **kwargs)}


def _ties_without_saying(model: Module) -> bool:
    """Before 4.31 `get_output_embeddings` was all that a class needed to have its head tied."""
    cls = type(model)
    if evidence.owner(cls, "_tie_weights"):
        return True
    if not evidence.owner(cls, "get_output_embeddings") or not getattr(model.config, "tie_word_embeddings", True):
        return False
    pairs = _embeddings(model).items()
    is_shared = any(model.get_parameter(head) is model.get_parameter(table) for head, table in pairs)
    return is_shared or (bool(pairs) and evidence.is_too_old_for_5(cls))


def _tied_keys(stock: Callable[..., Any], module: Module) -> Any:
    for part in module.modules():
        _convert_list(part)
    return stock(module)


def _old_tie_weights(
    stock: Callable[..., Any], model: Module, /, missing_keys: set[str] | None = None, recompute_mapping: bool = True
) -> Any:
    result = stock(model)
    messages.say_once(f"{type(model).__name__}.tie_weights takes no arguments, so compatfix calls it without any.")
    if missing_keys:  # what it has tied to a loaded weight must not be initialized again
        missing_keys -= _shared(model, [f"^{re.escape(name)}$" for name in missing_keys]).keys()
    return result


def install(patcher: Patcher, modeling: Any) -> None:
    """A model in today's form passes through each of these untouched."""
    base, seen = modeling.PreTrainedModel, weakref.WeakSet[type]()

    def init(stock: Callable[..., None], model: Module, /, *args: Any, **kwargs: Any) -> None:
        for cls in type(model).__mro__:
            if "tie_weights" in vars(cls) and cls not in seen:
                seen.add(cls)
                if len(functions.signature(vars(cls)["tie_weights"]).parameters) == 1:
                    patcher.wrap(cls, "tie_weights", _old_tie_weights)
        stock(model, *args, **kwargs)

    patcher.wrap(base, "__init__", init)
    patcher.wrap(base, "get_expanded_tied_weights_keys", _expanded, takes=("all_submodels",))
    patcher.wrap(modeling, "_get_tied_weight_keys", _tied_keys, takes=("module",))
    if _ALL not in vars(base):
        patcher.set(base, _ALL, _WithoutPostInit())
