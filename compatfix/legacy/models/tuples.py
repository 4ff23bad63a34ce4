"""Lets upstream's models take a cache as tuples again, and then return one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.patching import Patcher

_NAME = "past_key_values"


def _forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    keyword = "cache" if "cache" in kwargs else _NAME
    layers = kwargs.get(keyword)
    if not isinstance(layers, (tuple, list)) or not layers or not _are_tensors(layers[0]):
        return stock(*args, **kwargs)
    from compatfix.legacy.restored import caches

    cache = caches.from_tuples(layers)
    messages.helped("old-tuple-caches", RAISES)
    outputs = stock(*args, **{**kwargs, keyword: cache})
    if isinstance(outputs, tuple):
        return tuple(caches.to_legacy_cache(cache) if output is cache else output for output in outputs)
    for name in [name for name, value in outputs.items() if value is cache]:
        outputs[name] = caches.to_legacy_cache(cache)
    return outputs


def _are_tensors(layer: object) -> bool:
    return isinstance(layer, (tuple, list)) and len(layer) in (2, 4) and all(hasattr(one, "shape") for one in layer)


def adapt(patcher: Patcher, cls: Any) -> None:
    """For one of upstream's backbones, if it takes only a Cache. A model with a head passes its argument on."""
    if "forward" in vars(cls) and cls.__module__.startswith("transformers.models.") and cls.__name__.endswith("Model"):
        parameters = functions.signature(cls.forward).parameters
        cache = parameters.get("cache") or parameters.get(_NAME)
        annotation = str(cache.annotation).lower() if cache else ""
        if "cache" in annotation and "tuple" not in annotation and "labels" not in parameters:
            patcher.wrap(cls, "forward", _forward, traced=True)
