"""Connects `construction` to `from_pretrained`, for model classes from outside transformers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from compatfix.core.fix import OWN_MODEL, Hook
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module
from compatfix.files import loading

if TYPE_CHECKING:
    from compatfix.files.loading.construction import Construction

BUFFERS, PARAMETERS = "own-model-buffers", "own-model-parameters"


def _current(waiting: bool = False) -> Construction | None:
    """That of the load in progress. If it is to be `waiting`, only before the model's `__init__` has begun."""
    load = loading.current()
    made: Construction | None = load.notes.get(PARAMETERS) or load.notes.get(BUFFERS) if load else None
    return None if made is None or (waiting and made.has_begun) else made


def _prepare(fix_id: str, load: loading.Load) -> None:
    partitioned = sys.modules[loading.MODEL.module].is_deepspeed_zero3_enabled()
    if not load.cls.__module__.startswith("transformers.") and not partitioned:
        from compatfix.files.loading.construction import Construction

        made = load.notes[fix_id] = _current() or Construction(lambda: loading.current() is load)
        made.keeps_parameters |= fix_id == PARAMETERS
        made.keeps_buffers |= fix_id == BUFFERS
        load.retry_if = made.may_have_caused


def _report(fix_id: str, load: loading.Load) -> None:
    if fix_id in load.notes and load.weights:
        load.notes[fix_id].report(fix_id, load.weights, parameters=fix_id == PARAMETERS)


def _init_contexts(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    contexts, made, meta = stock(*args, **kwargs), _current(waiting=True), sys.modules["torch"].device("meta")
    return [made.instead_of_meta_device() if made and context == meta else context for context in contexts]


def _move_missing(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    with made.keeping_values(model) if (made := _current()) else nullcontext():
        return stock(model, *args, **kwargs)


def _release(stock: Callable[..., Any], model: Module, /, missing_keys: list[str], *args: Any, **kwargs: Any) -> Any:
    if made := _current():
        made.release(model, set(missing_keys))
    return stock(model, missing_keys, *args, **kwargs)


def _no_init_weights(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    context, made = stock(*args, **kwargs), _current(waiting=True)
    return made.with_initializers(context) if made else context


def _init_empty_weights(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if made := _current(waiting=True):
        made.uses_meta = True
    return nullcontext() if made else stock(*args, **kwargs)


def _initialize_weights(stock: Callable[..., Any], model: Module, /, module: Module, *args: Any, **kwargs: Any) -> Any:
    with made.initializing(module) if (made := _current()) else nullcontext():
        return stock(model, module, *args, **kwargs)


def _patch(patcher: Patcher, modeling: ModuleType) -> None:
    base = modeling.PreTrainedModel
    patcher.wrap(base, "_initialize_weights", _initialize_weights, takes=("module",))
    if hasattr(base, "_move_missing_keys_from_meta_to_device"):  # from 5.0
        patcher.wrap(base, "get_init_context", _init_contexts)
        patcher.wrap(base, "_move_missing_keys_from_meta_to_device", _move_missing)
    else:
        patcher.wrap(modeling, "no_init_weights", _no_init_weights)
        patcher.wrap(modeling, "init_empty_weights", _init_empty_weights)
    if hasattr(base, "_move_missing_keys_from_meta_to_cpu"):  # from 4.50
        patcher.wrap(base, "_move_missing_keys_from_meta_to_cpu", _release, takes=("missing_keys",))


_HOOK = Hook(loading.MODEL.module, _patch, "own-models", OWN_MODEL)


def hooks(fix_id: str) -> tuple[Hook, ...]:
    """The hooks of either fix."""
    before = loading.BEFORE.add(partial(_prepare, fix_id), loading.MODEL, when=OWN_MODEL)
    return _HOOK, *before, *loading.AFTER.add(partial(_report, fix_id), loading.MODEL, when=OWN_MODEL)
