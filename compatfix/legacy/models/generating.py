"""Gives an older model class `generate`, and translates between upstream's loop and the class's own methods."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Cache, GenerationMixin

from compatfix.core import code, functions, messages
from compatfix.core.patching import Patcher
from compatfix.legacy.models import evidence, mixin
from compatfix.legacy.models.evidence import PREPARE, Caching
from compatfix.legacy.models.mixin import NAME, OLD_NAME, Keywords
from compatfix.legacy.restored import caches

FIX_ID = "old-model-generation"
_FOR_THE_LOOP = ("next_sequence_length", "is_first_iteration", "cache_position")


class _Adapter:
    """What one class's `prepare_inputs_for_generation` takes, and what its `forward` does."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.is_own = bool(evidence.owner(cls, PREPARE))
        self.starts_without_cache = self.is_own and evidence.caching(cls) is not Caching.OBJECTS
        # One that does not read the old name gets the cache as it does unpatched, among its other keywords.
        takes_new = NAME in functions.signature(cls.forward).parameters
        is_passed_on = functions.takes(cls.forward, NAME) and not code.reads(cls.forward, OLD_NAME)
        self.name = NAME if takes_new or is_passed_on else OLD_NAME
        # An architecture's own preparation suits upstream's loop, and so does an override that only adds to it.
        self.needs_earlier_steps = not evidence.extends_architecture(cls) or (self.is_own and not _only_adds(cls))
        self.starts_without_cache &= self.needs_earlier_steps or code.reads(getattr(cls, PREPARE), OLD_NAME)
        self.not_for_prepare = [name for name in _FOR_THE_LOOP if not functions.takes(getattr(cls, PREPARE), name)]
        self.not_for_forward = set(_FOR_THE_LOOP) - functions.signature(cls.forward).parameters.keys()
        if mixin.HAS_POSITIONS and functions.takes(cls.forward, "cache_position"):
            self.not_for_forward.discard("cache_position")

    def prepare(self, stock: Callable[..., Keywords], model: Any, /, *args: Any, **kwargs: Any) -> Keywords:
        if type(model) is not self.cls:  # a subclass's adapter has been here
            return stock(model, *args, **kwargs)
        messages.acted(FIX_ID)
        kwargs = {name: value for name, value in kwargs.items() if name not in self.not_for_prepare}
        if self.is_own and NAME in kwargs and (self.needs_earlier_steps or code.reads(stock, OLD_NAME)):
            kwargs[OLD_NAME] = kwargs.pop(NAME)
        empty = None
        if self.starts_without_cache and isinstance(cache := kwargs.get(OLD_NAME), Cache):
            kwargs[OLD_NAME] = caches.as_earlier(cache)
            if isinstance(kwargs[OLD_NAME], caches.EarlierCache) and not cache.get_seq_length():
                empty, kwargs[OLD_NAME] = kwargs[OLD_NAME], None  # `is None` was the test for the first step
        inputs = dict(stock(model, *args, **kwargs))
        named = [inputs.pop(name) for name in dict.fromkeys((NAME, OLD_NAME)) if name in inputs]
        if named or empty is not None:
            inputs[self.name] = next((cache for cache in named if cache is not None), empty)
        return {name: value for name, value in inputs.items() if name not in self.not_for_forward}


def _only_adds(cls: Any) -> bool:
    """Whether the class's method hands its keywords on to its parent's, and names none that the loop has lost."""
    method = getattr(cls, PREPARE)
    return (
        PREPARE in code.words(method)
        and functions.takes_any_keyword(method)
        and not code.reads(method, "cache_position")
    )


def _reorder(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A class's `_reorder_cache` is for tuples. transformers 4 let upstream's caches reorder themselves."""
    cache = args[-2] if len(args) > 1 else ()
    if isinstance(cache, Cache) and not evidence.is_foreign(type(cache)):
        cache.reorder_cache(args[-1])
        return cache
    return None if cache is None else stock(*args, **kwargs)


def _update(
    stock: Callable[..., Keywords], model: Any, outputs: Any, model_kwargs: Keywords, *args: Any, **kwargs: Any
) -> Keywords:
    """A class's own `_update_model_kwargs_for_generation` keeps the cache under its old name."""
    if NAME not in model_kwargs:  # the class's own loop calls it, or there is no cache
        return stock(model, outputs, model_kwargs, *args, **kwargs)
    model_kwargs[OLD_NAME] = model_kwargs.pop(NAME)
    state = stock(model, outputs, model_kwargs, *args, **kwargs)
    if (cache := state.pop(OLD_NAME, None)) is not None:
        state[NAME] = cache
    return state


def adapt(patcher: Patcher, cls: Any, earlier: weakref.WeakSet[type]) -> None:
    """Call this once for a class, before its first instance is initialized. `earlier` has those that came before."""
    adapter = _Adapter(cls)
    if not issubclass(cls, GenerationMixin):
        bases, cls.__bases__ = cls.__bases__, (*cls.__bases__, GenerationMixin)
        evidence.given_generation.add(cls)
        patcher.on_undo(partial(setattr, cls, "__bases__", bases))
    if adapter.needs_earlier_steps:
        if not earlier:
            mixin.install(patcher, earlier)
        earlier.add(cls)
    patcher.wrap(cls, PREPARE, adapter.prepare)
    for name, wrapper in (("_reorder_cache", _reorder), ("_update_model_kwargs_for_generation", _update)):
        if home := evidence.owner(cls, name):
            patcher.wrap(home, name, wrapper)
