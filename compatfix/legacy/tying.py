"""Tied weights for a model class of transformers 4, which tied the output embeddings to the input embeddings."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from collections.abc import Callable, Container
from contextvars import ContextVar
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import Call
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module
from compatfix.core.tensors import is_whole
from compatfix.core.versions import Span, loaded_in
from compatfix.legacy.models import evidence

_FIX_ID, _ALL = "old-model-classes", "all_tied_weights_keys"
_SHARED = "_shared_weights_keys"  # what the model shares by itself, whatever its config says
_IGNORED = ("_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_load_missing")
_in_post_init: ContextVar[bool] = ContextVar("in post_init", default=False)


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


def _as_mapping(model: Any, reason: str, ties_head: bool = True) -> None:
    """Give this one model the mapping that upstream wants. It is plain data, so a pickle of it needs no compatfix."""
    config = getattr(model, "config", None)
    tied = _embeddings(model) if ties_head and getattr(config, "tie_word_embeddings", True) else {}
    if tied and config is not None:
        config.tie_word_embeddings = True  # which was the default, and so is missing from old files
    shared = _shared(model, [*(model._tied_weights_keys or ()), *_tied_by_hooks(model)])
    vars(model).update({_SHARED: shared, "_tied_weights_keys": {**shared, **tied}})
    if shared or tied:
        messages.acted(_FIX_ID)
        messages.say_once(f"{type(model).__name__} {reason}, so compatfix ties its weights as transformers 4 did.")


def _convert_list(model: Any) -> None:
    # Saving asks every module, and a module's failed lookup is slow.
    keys = vars(model).get("_tied_weights_keys", getattr(type(model), "_tied_weights_keys", None))
    keys = model._tied_weights_keys if isinstance(keys, property) else keys
    if not isinstance(keys, (list, tuple)):
        return
    # Upstream raises here if the config says tied. Otherwise only the list itself can ask for a tied head.
    raises = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    if keys:
        is_listed = any(re.search(pattern, head) for head in _embeddings(model) for pattern in keys)
        _as_mapping(model, "has a list as _tied_weights_keys", ties_head=raises or is_listed)
    elif raises:
        vars(model)["_tied_weights_keys"] = {}


class _WithoutPostInit:
    """What `post_init` would have set, for a model that never called it. An instance's own attribute comes first."""

    def __get__(self, model: Any, owner: type | None = None) -> Any:
        if model is None:
            return self
        if _in_post_init.get():  # a parent asks, and takes no answer for none
            return model.get_expanded_tied_weights_keys(all_submodels=True)
        if loaded_in("transformers", Span("5.9.0")):
            vars(model).update({name: set(getattr(model, name) or ()) for name in _IGNORED})
        if model._tied_weights_keys is None:
            _as_mapping(model, "does not call post_init")
        return vars(model).setdefault(_ALL, model.get_expanded_tied_weights_keys(all_submodels=True))


def _post_init(stock: Callable[..., None], model: Module, /) -> None:
    token = _in_post_init.set(True)
    try:
        stock(model)
    finally:
        _in_post_init.reset(token)


def _expanded(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    _convert_list(model)
    if model._tied_weights_keys is None and _shares_its_head(model):  # upstream could not save it
        _as_mapping(model, "has no _tied_weights_keys")
    return {**vars(model).get(_SHARED, {}), **stock(model, *args, **kwargs)}


def _shares_its_head(model: Module) -> bool:
    pairs = _embeddings(model).items() if evidence.owner(type(model), "get_output_embeddings") else ()
    return any(model.get_parameter(head) is model.get_parameter(table) for head, table in pairs)


def _tie_as_saved(model: Module, missing: Container[str]) -> None:
    """Once the weights are read. Before 4.31 `get_output_embeddings` was all that a class needed for a tied head.

    The proof is a checkpoint of this very code, which holds no head; or, from transformers 4, a copy of the embeddings.
    """
    if not evidence.has_saved(type(model), model.config):
        return
    is_from_4, base = evidence.is_saved_by_4(model.config), sys.modules["transformers"].PreTrainedModel
    for path, part in model.named_modules():
        if not isinstance(part, base) or not evidence.is_foreign(type(part)) or part._tied_weights_keys:
            continue
        start, is_tied = f"{path}." if path else "", getattr(part.config, "tie_word_embeddings", is_from_4)
        has_hooks = any(evidence.owner(type(module), "_tie_weights") for module in part.modules())
        lacks_weights = any(start + name in missing for name, _ in part.named_parameters())
        ties_head = is_tied and any(
            (start + head in missing) != (start + table in missing)
            or (is_from_4 and start + head not in missing and _are_equal(part, head, table))
            for head, table in _embeddings(part).items()
        )
        if ties_head or (has_hooks and lacks_weights):
            _as_mapping(part, "was saved with tied weights", ties_head)
            getattr(model, _ALL).update({start + a: start + b for a, b in part._tied_weights_keys.items()})


def _load_weights(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The loader of 5.0 makes every parameter trainable, also one that `__init__` froze."""
    call = Call(stock, args, kwargs)
    if not evidence.is_foreign(type(model := call["model"])):
        return call.run()
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    result = call.run()
    for name in frozen:
        with contextlib.suppress(AttributeError):  # a quantizer may have replaced its module
            model.get_parameter(name).requires_grad_(False)
    _tie_as_saved(model, (result if hasattr(result, "missing_keys") else result[0]).missing_keys)
    return result


def _are_equal(model: Module, *names: str) -> bool:
    head, table = map(model.get_parameter, names)
    return is_whole(head) and is_whole(table) and bool(head.equal(table.to(head)))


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
    patcher.wrap(base, "post_init", _post_init)
    patcher.wrap(base, "_load_pretrained_model", _load_weights, takes=("model",))
    patcher.wrap(base, "get_expanded_tied_weights_keys", _expanded, takes=("all_submodels",))
    patcher.wrap(modeling, "_get_tied_weight_keys", _tied_keys, takes=("module",))
    if _ALL not in vars(base):
        patcher.set(base, _ALL, _WithoutPostInit())
