"""`torch.compile` wraps a module, which puts `_orig_mod` into the names of its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from compatfix.core.protocols import Module

INNER = "_orig_mod"


def inner(module: Module) -> Module:
    """The module under its wrapper, if it has one."""
    return getattr(module, "_modules", {}).get(INNER, module)  # type: ignore[no-any-return]


def has_wrappers(model: Module) -> bool:
    """Whether the model or a part of it is wrapped."""
    return any(INNER in module._modules for module in model.modules())


@contextmanager
def without_wrappers(model: Module) -> Iterator[None]:
    """Take the wrappers of its parts out of the model's tree."""
    places = [
        (module._modules, name, child)
        for module in model.modules()
        for name, child in module._modules.items()
        if child is not None and INNER in child._modules
    ]
    for children, name, child in places:
        children[name] = inner(child)
    try:
        yield
    finally:
        for children, name, child in places:
            children[name] = child
