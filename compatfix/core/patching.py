"""One replacement and its undo.

A method has one wrapper, however many fixes are its stages. It is a wrapt proxy, which shows the stock function's code,
signature and source to the scripts and libraries that read them. What a model's `forward` reaches is a plain closure,
since torch.compile skips or crashes on a proxy.
"""

from __future__ import annotations

import copy
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Callable
from collections.abc import Set as AbstractSet
from types import MethodType
from typing import Any, cast

import wrapt

from compatfix.core import functions, guard, order
from compatfix.core.calls import ABSENT
from compatfix.core.state import process
from compatfix.errors import PatchError

Wrapper = Callable[..., Any]  # called as wrapper(stock, *args, **kwargs)


class Stage:
    """One wrapper's part in a proxy. If it has `fix_ids`, an error of its own turns them off."""

    def __init__(self, wrapper: Wrapper, fix_ids: AbstractSet[str], rank: tuple[int, str] = (0, "")) -> None:
        self.wrapper, self.fix_ids, self.rank = wrapper, fix_ids, rank


class _Rest:
    """A stage's `stock`: the later stages and upstream's function. It tells their errors from the stage's own."""

    __slots__ = ("__wrapped__", "_call", "raised", "returned")

    def __init__(self, call: Callable[..., Any], stock: Callable[..., Any]) -> None:
        self._call, self.__wrapped__, self.raised, self.returned = call, stock, 0, ABSENT

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self.returned = self._call(*args, **kwargs)
        except Exception as error:
            self.raised = id(error)  # the error itself would make a cycle through its traceback
            raise
        return self.returned

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


def _guarded(stage: Stage, call: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """If the stage fails, upstream's result stands. Its function is called then, unless it has returned already."""
    if stage.fix_ids and stage.fix_ids <= process.off:
        return call(*args, **kwargs)
    rest = _Rest(call, stock)
    try:
        return stage.wrapper(rest, *args, **kwargs)
    except Exception as error:
        if id(error) == rest.raised or guard.passes(error) or not stage.fix_ids:
            raise
        guard.turn_off(stage.fix_ids, error)
    return call(*args, **kwargs) if rest.returned is ABSENT else rest.returned


class Proxy(wrapt.CallableObjectProxy):  # type: ignore[misc, type-arg, unused-ignore]
    """Looks like `stock`, and runs its stages around it. No pickle refers to it."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        super().__init__(stock)
        self._self_call, self._self_stages = stock, list[Stage]()
        self._self_places = list[tuple[Any, str, Any, Any]]()  # an owner, a name, what was there, and what is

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


_on_classes: dict[tuple[int, str], Proxy] = {}  # and on modules: by the id of the owner, and the name


def _restage(proxy: Proxy, add: Stage | None = None, remove: Stage | None = None) -> None:
    """Of stages with one rank, the later is the outer. Without any, the proxy leaves the places where it still is.

    Other code may have wrapped or copied it, so it goes on working, as the stock function.
    """
    stages = [stage for stage in (add, *proxy._self_stages) if stage and stage is not remove]
    proxy._self_stages, call = sorted(stages, key=operator.attrgetter("rank")), proxy.__wrapped__
    for stage in reversed(proxy._self_stages):
        call = functools.partial(_guarded, stage, call, proxy.__wrapped__)
    proxy._self_call = call
    while not stages and proxy._self_places:
        owner, name, before, ours = proxy._self_places.pop()
        if _own(owner, name) is ours:
            _put(owner, name, before)


def _place(proxy: Proxy, owner: Any, name: str) -> None:
    before = _own(owner, name)
    ours = type(before)(proxy) if isinstance(before, (classmethod, staticmethod)) else proxy
    proxy._self_places.append((owner, name, before, ours))
    _put(owner, name, ours)


def _proxy_at(owner: Any, name: str, stock: Any) -> Proxy:
    """The one that is there, or a new one around `stock`."""
    own = _own(owner, name)
    function = own.__func__ if isinstance(own, (classmethod, staticmethod)) else own
    if type(function) is Proxy and any(place[0] is owner and place[3] is own for place in function._self_places):
        return function
    _place(proxy := Proxy(stock if function is own else function), owner, name)
    return proxy


class Patcher:
    """The replacements of one hook, for the fixes that list it. They are undone together."""

    def __init__(self, name: str = "") -> None:
        self.on, self.name, self.fix_ids = True, name, set[str]()
        self.users = set[str]()  # the fixes that need it now; `fix_ids` are those that its errors turn off
        self._made: list[tuple[Any, str, Any, Any]] = []
        self._placed: list[Proxy] = []
        self._undoers: list[Callable[[], None]] = []
        self._staged: weakref.WeakKeyDictionary[Stage, weakref.ref[Proxy]] = weakref.WeakKeyDictionary()

    def set(self, owner: Any, name: Any, value: Any) -> None:
        """Set an attribute of a class or module, or an entry of a dict."""
        self._made.append((owner, name, _own(owner, name), value))
        _put(owner, name, value)

    def on_undo(self, action: Callable[[], None]) -> None:
        """Register how to undo a change that is not an attribute's replacement."""
        self._undoers.append(action)

    def _stage(self, proxy: Proxy, wrapper: Wrapper, name: str = "") -> Proxy:
        if self.on:
            stage = Stage(wrapper, self.fix_ids, order.rank(name, self.name))
            self._staged[stage] = weakref.ref(proxy)  # which may hold a trainer
            _restage(proxy, add=stage)
        return proxy

    def switched(self, stock: Callable[..., Any], wrapper: Wrapper, traced: bool = False) -> Callable[..., Any]:
        """A function that runs `wrapper` until the undo, and `stock` after it. torch.compile can run it if `traced`."""
        if not traced:
            return self._stage(Proxy(stock), wrapper)

        torch, stage = sys.modules.get("torch"), Stage(wrapper, self.fix_ids)
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None)
        is_compiling = is_compiling or (torch._utils.is_compiling if hasattr(torch, "_utils") and torch else bool)

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not self.on:
                return stock(*args, **kwargs)
            if is_compiling():
                return wrapper(stock, *args, **kwargs)
            return _guarded(stage, stock, stock, *args, **kwargs)

        return patched

    def wrap(
        self,
        owner: Any,
        name: str,
        wrapper: Wrapper,
        takes: tuple[str, ...] = (),
        traced: bool = False,
        imported_in: tuple[str, ...] = (),
    ) -> Any:
        """Add a stage to a function or method that has the parameters in `takes`. A class method gets its class.

        `imported_in` names the packages whose modules may have imported the function by name.
        """
        # One that is there takes the stage even if other code has wrapped it since, as if the stage had come in time.
        earlier = _on_classes.get((id(owner), name))
        earlier = earlier if earlier is not None and earlier._self_stages and not traced else None
        stock, own = _expect(owner, name, takes, earlier), _own(owner, name)
        if not self.on:
            return None
        if traced:
            return self.set(owner, name, self.switched(stock, wrapper, traced))
        proxy = _on_classes[id(owner), name] = _proxy_at(owner, name, stock) if earlier is None else earlier
        for holder in (
            [module for key, module in list(sys.modules.items()) if key.startswith(imported_in)] if imported_in else ()
        ):
            held = getattr(holder, "__dict__", {}).get(name)
            if (
                held is own is not proxy
                or (held is proxy.__wrapped__)
                or (type(held) is Proxy and not held._self_stages and held is not proxy)
            ):
                _place(proxy, holder, name)
        self._placed.append(proxy)
        return self._stage(proxy, wrapper, name)

    def on_subclass(self, base: Any, notice: Callable[[Any], object]) -> None:
        """Call `notice` with each class that is derived from `base` from now on."""

        def inherited(cls: Any, /, **options: Any) -> None:
            super(base, cls).__init_subclass__(**options)

        def noticing(stock: Callable[..., None], cls: Any, /, **options: Any) -> None:
            stock(cls, **options)
            notice(cls)

        if "__init_subclass__" not in vars(base):
            (proxy := Proxy(inherited))._self_places.append((base, "__init_subclass__", ABSENT, classmethod(proxy)))
            _put(base, "__init_subclass__", proxy._self_places[0][3])
        self.wrap(base, "__init_subclass__", noticing)

    def wrap_property(self, owner: Any, name: str, getter: Wrapper, **accessors: Any) -> None:
        """Wrap a property's getter. `fset` and `fdel` are added where the property has none."""
        stock = vars(owner).get(name)
        if not isinstance(stock, property) or stock.fget is None:
            raise PatchError(f"{_name(owner)}.{name} is not a property")
        fset, fdel = stock.fset or accessors.get("fset"), stock.fdel or accessors.get("fdel")
        self.set(owner, name, property(self.switched(stock.fget, getter, traced=True), fset, fdel, stock.__doc__))

    def displaced(self) -> list[str]:
        """The attributes that other code has replaced with something that no longer calls ours."""
        made = (*self._made, *(place for proxy in self._placed for place in proxy._self_places))
        changed = ((owner, name, ours) for owner, name, _, ours in made if _own(owner, name) is not ours)
        return [
            f"{_name(owner)}.{name}"
            for owner, name, ours in changed
            if not _may_call(_own(owner, name), ours) and all(ours is not one for one in _space(owner).values())
        ]

    def undo(self) -> None:
        """Switch every wrapper off, and restore each attribute where ours is still outermost."""
        self.on, self._placed = False, []
        for stage, reference in list(self._staged.items()):
            if (proxy := reference()) is not None:
                _restage(proxy, remove=stage)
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
        self.before = self.space.get(self.name, ABSENT)
        self.space[self.name] = self.value

    def __exit__(self, *exception: object) -> None:
        if self.space.get(self.name) is self.value:
            _put(self.space, self.name, self.before)


class intercept:
    """A context in which calls to one object's method pass through `wrapper`, outside any subclass's override."""

    __slots__ = ("_instance", "_name", "_proxy", "_stage")

    def __init__(self, instance: Any, name: str, wrapper: Wrapper, *fix_ids: str) -> None:
        self._instance, self._name, self._stage = instance, name, Stage(wrapper, frozenset(fix_ids), (-1, ""))

    def __enter__(self) -> None:
        self._proxy = _proxy_at(vars(self._instance), self._name, getattr(self._instance, self._name))
        _restage(self._proxy, add=self._stage)

    def __exit__(self, *exception: object) -> None:
        _restage(self._proxy, remove=self._stage)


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
    return _space(owner).get(name, ABSENT)


def _put(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, dict):
        if value is ABSENT:
            del owner[name]
        else:
            owner[name] = value
    elif value is ABSENT:
        delattr(owner, name)
    else:
        wrapt.apply_patch(owner, name, value)


def _name(owner: Any) -> str:
    return str(getattr(owner, "__name__", type(owner).__name__))


def _expect(owner: Any, name: str, takes: tuple[str, ...], ours: Proxy | None) -> Any:
    target = getattr(owner, name, None) if ours is None else ours
    if not callable(target):
        raise PatchError(f"{_name(owner)} has no function {name}")
    missing = takes and [one for one in takes if one not in functions.parameters(target)]
    if missing:
        raise PatchError(f"{_name(owner)}.{name} has no parameter {missing[0]}")
    return target
