"""Whether a callable that other code put in the place of ours still holds ours."""

from __future__ import annotations

import functools
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

_LIMIT = 2000  # objects looked at


def holds(outer: object, ours: object) -> bool:
    """Whether `ours` can be reached from `outer` as wrappers keep what they wrap. In doubt it says yes."""
    if isinstance(ours, property):
        ours = ours.fget
    elif isinstance(ours, (classmethod, staticmethod)):
        ours = ours.__func__
    waiting: deque[tuple[object, tuple[str, ...]]] = deque([(outer, ())])
    seen = {id(outer): outer}
    while waiting:
        holder, names = waiting.popleft()
        if holder is ours or len(seen) > _LIMIT:
            return True
        if type(holder) is FunctionType:
            if _package(holder) == "transformers":
                continue  # upstream's own, or a copy of its source that was run among its globals
            names = holder.__code__.co_names
        for held in _held_by(holder, names):
            if id(held) not in seen:
                seen[id(held)] = held
                waiting.append((held, names))
    return False


def _package(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__", "")).partition(".")[0]


def _held_by(holder: Any, names: tuple[str, ...]) -> Iterator[object]:
    """`names` are those that the nearest function uses; of a module or class, only they are followed."""
    kind = type(holder)
    if kind is FunctionType:
        yield from (*vars(holder).values(), *(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values())
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # a cell that is still empty
                yield cell.cell_contents
        if _package(holder) != "compatfix":
            yield from (holder.__globals__[name] for name in names if name in holder.__globals__)
    elif issubclass(kind, (ModuleType, type)):
        yield from (vars(holder)[name] for name in names if name in vars(holder))
    elif kind is dict:
        yield from filter(callable, holder.values())
    elif kind in (list, tuple):
        yield from filter(callable, holder)
    elif issubclass(kind, (functools.partial, functools.partialmethod)):
        yield from (holder.func, *holder.args, *holder.keywords.values())
    elif kind in (MethodType, classmethod, staticmethod):
        yield from (holder.__func__, getattr(holder, "__self__", None))
    elif kind is property:
        yield holder.fget
    elif inspect.getattr_static(holder, "__wrapped__", None) is not None:
        yield holder.__wrapped__
    elif not kind.__module__.startswith(("compatfix.", "builtins")):
        yield from filter(callable, getattr(holder, "__dict__", {}).values())
