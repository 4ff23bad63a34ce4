"""Adapts a class when its first instance is made, which covers classes from before and after `apply()`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from compatfix.core.patching import Patcher


def on_first_use(patcher: Patcher, base: type, adapt: Callable[[Any], None], parents: bool = False) -> None:
    """`adapt` is called once for each subclass of `base` that is used, and if wanted for each of its `parents`."""
    seen = weakref.WeakSet[type]()

    def init(stock: Callable[..., None], instance: object, /, *args: Any, **kwargs: Any) -> None:
        for cls in type(instance).__mro__ if parents else (type(instance),):
            if cls not in seen:
                adapt(cls)
                seen.add(cls)
        stock(instance, *args, **kwargs)

    patcher.wrap(base, "__init__", init)
