"""transformers 5 builds a model on the meta device, and leaves what it does not load for `_init_weights` to fill.

A model written for transformers 4 fills its buffers in `__init__`. Where one stays unfilled, the model is built a
second time, without weights, to get the value.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.fixes.guard import deciding
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module

_ID = "own-model-buffers"

# For each model that is being loaded: the call that made it, and the default dtype at the time.
_recipes: WeakKeyDictionary[Module, tuple[Callable[[], Module], Any]] = WeakKeyDictionary()
# And the keys that its checkpoint lacks.
_missing: WeakKeyDictionary[Module, set[str]] = WeakKeyDictionary()


@contextmanager
def _noting_arguments(model_class: type) -> Iterator[None]:
    def init(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> None:
        patcher.undo()  # only the call that from_pretrained makes
        with deciding(_ID):
            # `__init__` may change its config, so the second call needs a copy.
            make = partial(type(model), *copy.deepcopy(args[:1]), *args[1:], **kwargs)
            _recipes[model] = make, sys.modules["torch"].get_default_dtype()
        stock(model, *args, **kwargs)

    patcher = Patcher()
    patcher.wrap(model_class, "__init__", init)
    try:
        yield
    finally:
        patcher.undo()


def _init_context(stock: Any, model_class: type, /, *args: Any, **kwargs: Any) -> Any:
    contexts = stock(model_class, *args, **kwargs)
    if model_class.__module__.startswith("transformers."):
        return contexts
    on_meta = any(isinstance(one, sys.modules["torch"].device) and one.type == "meta" for one in contexts)
    return [*contexts, _noting_arguments(model_class)] if on_meta else contexts


def _noting_missing(stock: Any, model: Module, /, missing_keys: Any, *args: Any, **kwargs: Any) -> Any:
    if _recipes and model in _recipes:
        _missing[model] = set(missing_keys)
    return stock(model, missing_keys, *args, **kwargs)


def _initialize(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    if not _recipes or model not in _recipes:
        return stock(model, *args, **kwargs)
    from compatfix.fixes.models.own_model_buffers import refilling

    (make, dtype), missing = _recipes.pop(model), _missing.pop(model, set())
    with deciding(_ID):
        refilling.mark(model, missing)
    result = stock(model, *args, **kwargs)
    with deciding(_ID):
        if unfilled := refilling.unfilled(model, missing):
            _refill(model, unfilled, partial(refilling.values, make, dtype))
    return result


def _refill(model: Module, unfilled: dict[str, Any], values: Callable[[], dict[str, Any]]) -> None:
    model_name = type(model).__name__
    try:
        known, reason = values(), "it depends on the weights"
    except Exception as error:  # the user's `__init__` did run once, so this must not end the loading
        known, reason = {}, f"{type(error).__name__}: {error}"
    for name, tensor in unfilled.items():
        if name in known and known[name].shape == tensor.shape:
            if tensor.is_meta:
                holder, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(holder), attribute, known[name])
            else:
                tensor.detach().copy_(known[name])
            messages.acted(
                _ID, f"loading left buffers of {model_name} unfilled", "they now have the values of __init__"
            )
        elif not tensor.is_meta:  # one without memory fails loudly when it is used
            tensor.detach().zero_()
            messages.say_once(
                f"the buffer {name} of {model_name} has no value after loading, and cannot be made again ({reason}). "
                "Fill it in _init_weights."
            )


def _patch(patcher: Patcher, modeling: Any) -> None:
    patcher.wrap(modeling.PreTrainedModel, "get_init_context", _init_context)
    patcher.wrap(modeling.PreTrainedModel, "_initialize_missing_keys", _initialize)
    moving = "_move_missing_keys_from_meta_to_device"
    patcher.wrap(modeling.PreTrainedModel, moving, _noting_missing, takes=("missing_keys",))


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="from_pretrained leaves the buffers of your own model that it does not load as uninitialized memory.",
    symptom="No message is printed. Outputs are wrong or NaN, and differ from one loading to the next.",
    remedy="A buffer that _init_weights leaves unfilled gets the value that __init__ gives it.",
    upstream=issue(48892),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["own-model", "own-buffers"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    changes_numbers=True,
    only_if="your own or remote model code has a buffer that the checkpoint lacks, such as a loss's class weights",
)
