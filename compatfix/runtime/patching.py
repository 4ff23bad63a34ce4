"""One replacement and its undo.

A wrapper is a wrapt proxy, which shows the stock function's code, signature and source to the scripts and libraries
that read them. What a model's `forward` reaches is a plain closure, since torch.compile skips or crashes on a proxy.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any, cast

import wrapt

from compatfix.errors import PatchError
from compatfix.runtime import functions

Wrapper = Callable[..., Any]  # called as wrapper(stock, *args, **kwargs)
_ABSENT: Any = object()


class Proxy(wrapt.CallableObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """Looks like `stock`, and runs `wrapper(stock, ...)` until it is switched off. No pickle refers to it."""

    _self_ended = cast("Any", None)

    def __init__(self, stock: Callable[..., Any], wrapper: Wrapper) -> None:
        super().__init__(stock)
        self._self_call = functools.partial(wrapper, stock)

    # A method here would add a Python call to every wrapper, some forty times in a training step.
    # An annotation in this class would hide the stock function's `__annotations__`.
    __call__ = cast("Any", property(operator.attrgetter("_self_call")))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __copy__(self) -> Proxy:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = copy.deepcopy(self.__wrapped__, memo)  # a bound method is copied with its object
        return self if copied is self.__wrapped__ else copied

    def __reduce_ex__(self, protocol: object) -> Any:
        import pkgutil

        stock = self.__wrapped__
        name = f"{getattr(stock, '__module__', '')}:{getattr(stock, '__qualname__', '<')}"
        # cloudpickle, and the hashing behind the cache of `datasets`, save a script's classes with all they hold.
        if isinstance(stock, MethodType) or "<" in name or name.startswith("__main__:"):
            return operator.getitem, ((stock,), 0)
        return pkgutil.resolve_name, (name,)


def _switch_off(proxy: Proxy) -> None:
    """Other code may have wrapped or copied the proxy, so it must go on working, as the stock function."""
    proxy._self_call = proxy.__wrapped__


class Patcher:
    """The replacements of one hook. They are undone together."""

    def __init__(self) -> None:
        self.on = True
        self._made: list[tuple[Any, str, Any, Any]] = []
        self._undoers: list[Callable[[], None]] = []
        self._proxies: weakref.WeakValueDictionary[int, Proxy] = weakref.WeakValueDictionary()  # one may hold a trainer

    def set(self, owner: Any, name: Any, value: Any) -> None:
        """Set an attribute of a class or module, or an entry of a dict."""
        self._made.append((owner, name, _own(owner, name), value))
        _put(owner, name, value)

    def on_undo(self, action: Callable[[], None]) -> None:
        """Register how to undo a change that is not an attribute's replacement."""
        self._undoers.append(action)

    def switched(self, stock: Callable[..., Any], wrapper: Wrapper, traced: bool = False) -> Callable[..., Any]:
        """A function that runs `wrapper` until the undo, and `stock` after it. torch.compile can run it if `traced`."""
        if not traced:
            proxy = Proxy(stock, wrapper)
            self._proxies[id(proxy)] = proxy
            if not self.on:
                _switch_off(proxy)
            return proxy

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.on:
                return wrapper(stock, *args, **kwargs)
            return stock(*args, **kwargs)

        return patched

    def wrap(self, owner: Any, name: str, wrapper: Wrapper, takes: tuple[str, ...] = (), traced: bool = False) -> None:
        """Wrap a function or method, which must have the parameters in `takes`. A class method gets its class."""
        stock, own = _expect(owner, name, takes), _own(owner, name)
        if isinstance(own, (classmethod, staticmethod)):
            self.set(owner, name, type(own)(self.switched(own.__func__, wrapper, traced)))
        else:
            self.set(owner, name, self.switched(stock, wrapper, traced))

    def wrap_everywhere(self, module: Any, name: str, wrapper: Wrapper, packages: tuple[str, ...]) -> None:
        """Wrap a function in its module, and wherever a loaded module of `packages` has imported it by name."""
        stock = _expect(module, name, ())
        patched = self.switched(stock, wrapper)
        for module_name in [one for one in list(sys.modules) if one.startswith(packages)]:
            holder = sys.modules.get(module_name)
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
        self.set(owner, name, property(self.switched(stock.fget, getter, traced=True), fset, fdel, stock.__doc__))

    def displaced(self) -> list[str]:
        """The attributes that other code has replaced with something that no longer calls ours."""
        changed = ((owner, name, ours) for owner, name, _, ours in self._made if _own(owner, name) is not ours)
        return [
            f"{_name(owner)}.{name}"
            for owner, name, ours in changed
            if not _may_call(_own(owner, name), ours) and all(ours is not one for one in _space(owner).values())
        ]

    def undo(self) -> None:
        """Switch every wrapper off, and restore each attribute where ours is still outermost."""
        self.on = False
        for proxy in self._proxies.values():
            _switch_off(proxy)
        while self._made:
            owner, name, before, ours = self._made.pop()
            if _own(owner, name) is ours:
                _put(owner, name, before)
        while self._undoers:
            self._undoers.pop()()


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


class _Interception(Shadow):
    __slots__ = ()

    def __exit__(self, *exception: object) -> None:
        _switch_off(self.value)
        if self.space.get(self.name) is not self.value:
            # A later interception has wrapped this one. When that ends, it removes both.
            self.value._self_ended = self.space, self.before
            return
        before = self.before
        while type(before) is Proxy and (ended := before._self_ended) and ended[0] is self.space:
            before = ended[1]
        _put(self.space, self.name, before)


def intercept(instance: Any, name: str, wrapper: Wrapper) -> Shadow:
    """A context in which calls to one object's method pass through `wrapper`, outside any subclass's override."""
    return _Interception(instance, name, Proxy(getattr(instance, name), wrapper))


def _may_call(replacement: Any, ours: Any, depth: int = 4) -> bool:
    """Whether what stands in the place of ours wraps it, or has it among its variables. In doubt it says yes."""
    outer, inner = (getattr(one, "fget", None) or getattr(one, "__func__", one) for one in (replacement, ours))
    layers = list(functions.layers(outer))
    if not layers or any(layer is inner for layer in layers):
        return callable(outer)
    if not depth or functions.package_of(layers[-1]) == "transformers":
        return False
    variables = inspect.getclosurevars(layers[-1])
    held = (*variables.nonlocals.values(), *variables.globals.values(), *(layers[-1].__defaults__ or ()))
    return any(one is inner or _may_call(one, inner, depth - 1) for one in filter(inspect.isfunction, held))


def _space(owner: Any) -> Any:
    return owner if isinstance(owner, dict) else vars(owner)


def _own(owner: Any, name: str) -> Any:
    return _space(owner).get(name, _ABSENT)


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        if value is _ABSENT:
            del owner[name]
        else:
            owner[name] = value
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        wrapt.apply_patch(owner, name, value)


def _name(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


def _expect(owner: Any, name: str, takes: tuple[str, ...]) -> Any:
    target = getattr(owner, name, None)
    if not callable(target):
        raise PatchError(f"{_name(owner)} has no function {name}")
    missing = takes and [one for one in takes if one not in functions.parameters(target)]
    if missing:
        raise PatchError(f"{_name(owner)}.{name} has no parameter {missing[0]}")
    return target
