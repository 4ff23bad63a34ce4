"""Lets a class, and every subclass of it, take the arguments of an earlier release."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.patching import Patcher, Wrapper
from compatfix.legacy.classes import earlier_defaults
from compatfix.legacy.renames import Removed, translate


def renaming(fix_id: str, rows: dict[str, Removed], function: Any, keep: bool = False) -> Wrapper:
    """A wrapper for a method that translates the old keywords which it does not have itself.

    With `keep`, old values stay on the object as plain attributes, where the code that gave them will read them.
    """

    def wrapper(stock: Any, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        own = {name: row for name, row in rows.items() if name in kwargs and _needs_translation(function, row)}
        if not own:
            return stock(instance, *args, **kwargs)
        messages.helped(fix_id, RAISES)
        old = {name: kwargs.pop(name) for name in own}
        given = dict(zip(list(functions.signature(function).parameters)[1:], args))
        caller = type(instance).__name__ + ("" if stock.__name__ == "__init__" else f".{stock.__name__}")
        for name, value in old.items():
            for new, translated in translate(own[name], value, {**given, **kwargs}, f"{caller}()").items():
                (given if new in given else kwargs)[new] = translated
        if keep:
            kwargs.update(earlier_defaults(type(instance), old, {**given, **kwargs}))
            vars(instance).update(_kept(old))  # for a subclass's __post_init__
        result = stock(instance, *given.values(), *args[len(given) :], **kwargs)
        if keep:
            remember(instance, old)
        return result

    return wrapper


def _needs_translation(function: Any, row: Removed) -> bool:
    """One with `**kwargs` takes the keyword as it is, and its parent translates what it passes on."""
    return not functions.takes(function, row.old) and (not row.new or functions.takes(function, row.new))


def _kept(old: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in old.items() if not name.endswith("_token")}


def remember(arguments: Any, old: dict[str, Any]) -> None:
    """Keep old values as plain attributes, which unpickle anywhere. A token is not kept a second time."""
    vars(arguments).update(_kept(old))
    if "evaluation_strategy" in old:
        vars(arguments)["evaluation_strategy"] = arguments.eval_strategy  # as the enum that it was turned into


def in_every_subclass(patcher: Patcher, base: type, make_wrapper: Callable[[Any, Any], Wrapper]) -> None:
    """Wrap the `__init__` of a class and of its subclasses, present and future."""
    done: weakref.WeakSet[type] = weakref.WeakSet()

    def adapt(cls: Any) -> None:
        init = vars(cls).get("__init__")
        if patcher.on and cls not in done and inspect.isfunction(init):
            done.add(cls)
            patcher.wrap(cls, "__init__", make_wrapper(cls, init))
        for subclass in cls.__subclasses__():
            adapt(subclass)

    def derived(cls: Any) -> None:
        adapt(cls)
        # @dataclass writes __init__ only after this hook, so that one is wrapped when the class is first called.
        # CPython cannot take a __new__ away again, which is why upstream's own classes get hooks instead.
        foreign = not cls.__module__.startswith("transformers.")
        if patcher.on and foreign and hasattr(cls, "__dataclass_fields__") and cls.__new__ is object.__new__:
            cls.__new__ = _AdaptingNew(cls, adapt)
        elif patcher.on and isinstance(new := vars(cls).get("__new__"), _AdaptingNew):
            new.adapters.append(adapt)

    patcher.on_subclass(base, derived)
    adapt(base)


class _AdaptingNew:
    """A `__new__` that adapts its class first."""

    def __init__(self, owner: Any, adapt: Callable[[Any], None]) -> None:
        self._owner, self.adapters = owner, [adapt]

    @property
    def __signature__(self) -> inspect.Signature:
        return functions.signature(self._owner.__init__)  # which `inspect` would otherwise hide behind ours

    def __call__(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        for adapt in self.adapters:
            adapt(self._owner)
        return object.__new__(cls)

    def __reduce__(self) -> Any:
        return getattr, (object, "__new__")  # for a class that is pickled by value
