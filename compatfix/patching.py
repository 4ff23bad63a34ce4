"""One replacement and its undo.

Wrappers are plain closures, because torch.compile skips a wrapt FunctionWrapper or crashes on it. They keep
`__wrapped__`, so `inspect.getsource` still gives upstream's text to the libraries that read it.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .errors import PatchError

Wrapper = Callable[..., Any]  # called as wrapper(stock, *args, **kwargs)
_ABSENT: Any = object()


class Patcher:
    """The replacements of one hook. They are undone together."""

    def __init__(self) -> None:
        self.on = True
        self._made: list[tuple[Any, str, Any, Any]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class or module, or an entry of a dict."""
        self._made.append((owner, name, _own(owner, name), value))
        _put(owner, name, value)

    def switched(self, stock: Callable[..., Any], wrapper: Wrapper) -> Callable[..., Any]:
        """A function that runs `wrapper` until the undo, and `stock` after it."""

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.on:
                return wrapper(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        return patched

    def wrap(self, owner: Any, name: str, wrapper: Wrapper, takes: tuple[str, ...] = ()) -> None:
        """Wrap a function or method, which must have the parameters named in `takes`."""
        self.set(owner, name, self.switched(_expect(owner, name, takes), wrapper))

    def wrap_users(self, owner: type, name: str, wrapper: Wrapper) -> None:
        """Wrap a method of a class that may be the user's, and so may be pickled by value."""
        stock = getattr(owner, name)
        self.set(owner, name, Portable(self.switched(stock, wrapper), vars(owner)[name]))

    def wrap_everywhere(self, module: Any, name: str, wrapper: Wrapper, packages: tuple[str, ...]) -> None:
        """Wrap a function in its module, and wherever a loaded module of `packages` has imported it by name."""
        stock = _expect(module, name, ())
        patched = self.switched(stock, wrapper)
        for module_name, holder in list(sys.modules.items()):
            if module_name.partition(".")[0] in packages and getattr(holder, "__dict__", {}).get(name) is stock:
                self.set(holder, name, patched)

    def around(self, owner: Any, name: str, context: Callable[[Any], AbstractContextManager[Any]]) -> None:
        """Run a method inside `context(self)`."""

        def within(stock: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            with context(instance):
                return stock(instance, *args, **kwargs)

        self.wrap(owner, name, within)

    def wrap_property(self, owner: Any, name: str, getter: Wrapper, **accessors: Any) -> None:
        """Wrap a property's getter. `fset` and `fdel` are added where the property has none."""
        stock = vars(owner).get(name)
        if not isinstance(stock, property) or stock.fget is None:
            raise PatchError(f"{_name(owner)}.{name} is not a property")
        fset, fdel = stock.fset or accessors.get("fset"), stock.fdel or accessors.get("fdel")
        self.set(owner, name, property(self.switched(stock.fget, getter), fset, fdel, stock.__doc__))

    def displaced(self) -> list[str]:
        """The attributes that other code has replaced with something that no longer calls ours."""
        return [f"{_name(owner)}.{name}" for owner, name, _, ours in self._made if not _calls(_own(owner, name), ours)]

    def undo(self) -> None:
        """Switch every wrapper off, and restore each attribute where ours is still outermost."""
        self.on = False
        while self._made:
            owner, name, before, ours = self._made.pop()
            if _own(owner, name) is ours:
                _put(owner, name, before)


class Portable:
    """A method that is pickled as the one which it replaced.

    cloudpickle, and the hashing behind the cache of `datasets`, save a script's classes with all that they hold.
    """

    def __init__(self, patched: Any, stock: Any) -> None:
        self.__wrapped__, self._stock = patched, stock

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self.__wrapped__.__get__(instance, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._stock,), 0)


class Shadow:
    """A context in which one object has another value for an attribute. Nothing of it outlasts the block."""

    __slots__ = ("before", "name", "space", "value")

    def __init__(self, instance: Any, name: str, value: Any) -> None:
        self.space, self.name, self.value = vars(instance), name, value

    def __enter__(self) -> None:
        self.before = self.space.get(self.name, _ABSENT)
        self.space[self.name] = self.value

    def __exit__(self, *exception: object) -> None:
        if self.space.get(self.name) is self.value:
            _put(self.space, self.name, self.before)


def intercept(instance: Any, name: str, wrapper: Wrapper) -> Shadow:
    """A context in which calls to one object's method pass through `wrapper`, outside any subclass's override."""
    method = getattr(instance, name)
    patched = functools.partial(wrapper, method)
    vars(patched).update(__wrapped__=method, __name__=name)
    return Shadow(instance, name, patched)


def _own(owner: Any, name: str) -> Any:
    return (owner if isinstance(owner, dict) else vars(owner)).get(name, _ABSENT)


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        if value is _ABSENT:
            del owner[name]
        else:
            owner[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        import wrapt

        wrapt.apply_patch(owner, name, value)


def _name(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


def _expect(owner: Any, name: str, takes: tuple[str, ...]) -> Any:
    target = getattr(owner, name, None)
    if not callable(target):
        raise PatchError(f"{_name(owner)} has no function {name}")
    missing = takes and [one for one in takes if one not in inspect.signature(target).parameters]
    if missing:
        raise PatchError(f"{_name(owner)}.{name} has no parameter {missing[0]}")
    return target


def _calls(outer: Any, ours: Any, depth: int = 12) -> bool:
    """Whether `outer` is `ours`, or holds it as wrappers do: in `__wrapped__`, its closure or a global it names."""
    if isinstance(outer, property) and isinstance(ours, property):
        outer, ours = outer.fget, ours.fget
    if outer is ours:
        return True
    if depth == 0 or not callable(outer) or isinstance(outer, type):
        return False
    if hasattr(outer, "__wrapped__"):
        return _calls(outer.__wrapped__, ours, depth - 1)
    if not inspect.isfunction(outer):
        return False
    try:
        held = inspect.getclosurevars(outer)
    except ValueError:  # a cell that is still empty
        return False
    return any(_calls(inner, ours, depth // 3) for inner in (*held.nonlocals.values(), *held.globals.values()))
