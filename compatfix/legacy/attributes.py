"""Old names as attributes of a class of arguments, read or assigned. A name that a subclass has is left alone."""

from __future__ import annotations

import dataclasses
import os
import weakref
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.guard import fail_safe
from compatfix.core.patching import Patcher, Wrapper
from compatfix.legacy.arguments import in_every_subclass, renaming
from compatfix.legacy.classes import rows_of
from compatfix.legacy.renames import Removed, translate

# How the old value follows from its successor's, where it is not simply the same.
_BACKWARDS: dict[str, Any] = {
    "warmup_ratio": lambda steps: steps if 0 < steps < 1 else 0.0,
    "group_by_length": lambda strategy: strategy == "group_by_length",
    "adafactor": lambda optim: optim == "adafactor",
    "include_inputs_for_metrics": lambda included: "inputs" in included,
}
_SAME = ("evaluation_strategy", "no_cuda", "max_seq_length", "torch_dtype")


def defines(cls: type, name: str) -> bool:
    """Whether the class or a parent has the name as an attribute, a field or a parameter of `__init__`."""
    if name in getattr(cls, "__dataclass_fields__", ()) or any(name in vars(parent) for parent in cls.__mro__):
        return True
    inits = (vars(parent).get("__init__") for parent in cls.__mro__[:-1])
    return any(name in functions.signature(init).parameters for init in inits if init)


def as_stock(holder: Any, instance: object, name: str) -> Any:
    """What a failed lookup comes to without the `__getattr__` that `holder` was given: a mixin's, or the error."""
    later = getattr(super(holder, instance), "__getattr__", None)
    return later(name) if later else object.__getattribute__(instance, name)


def take_old_names(patcher: Patcher, base: type) -> None:
    """Let a dataclass and its subclasses take their old names as keywords, and have them as attributes."""
    names = _Attributes()
    in_every_subclass(
        patcher, base, lambda cls, init: names.making(renaming(patcher.name, names.rows(cls), init, keep=True))
    )
    names.install(patcher, base)


class _Attributes:
    def __init__(self) -> None:
        self._rows: weakref.WeakKeyDictionary[type, dict[str, Removed]] = weakref.WeakKeyDictionary()
        self._being_made: list[int] = []
        self._set_by_class: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()

    def rows(self, cls: type) -> dict[str, Removed]:
        if cls not in self._rows:
            self._rows[cls] = rows_of(cls)
        return self._rows[cls]

    def _is_own(self, cls: type, name: str) -> bool:
        return name in self._set_by_class.get(cls, ()) or defines(cls, name)

    def making(self, init: Wrapper) -> Wrapper:
        """Extend a wrapper of `__init__`: what a class assigns while it is made is an attribute of its own."""

        def wrapper(stock: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> None:
            self._being_made.append(id(arguments))
            try:
                init(stock, arguments, *args, **kwargs)
            finally:
                self._being_made.remove(id(arguments))
            if id(arguments) not in self._being_made:
                self._mention_unread(arguments)

        return wrapper

    def _mention_unread(self, arguments: Any) -> None:
        """A subclass may have declared the name to change upstream's default, or for itself. There is no telling."""
        fields, values = arguments.__dataclass_fields__, vars(arguments)
        for name, row in self.rows(type(arguments)).items():
            asks = name in values and row.new in fields and values[name] not in (None, row.default)
            if asks and values.get(row.new) == _default(fields[row.new]) and self._is_own(type(arguments), name):
                messages.say_once(
                    f"{type(arguments).__name__} defines its own {name}, which Trainer ignores from {row.release}. "
                    f"If it is meant for Trainer, set {row.new}."
                )

    def install(self, patcher: Patcher, holder: Any) -> None:
        """Code that looks for the names to tell releases apart, on the class or on an instance, does not find them."""

        def read(arguments: Any, name: str) -> Any:
            cls = type(arguments)
            with fail_safe(patcher.name):
                rows = self.rows(cls)
                if (
                    name in rows
                    and not hasattr(super(holder, arguments), "__getattr__")
                    and not self._is_own(cls, name)
                ):
                    from compatfix.core import introspection

                    if cls.__getattr__ is read and introspection.would_raise():
                        messages.helped(patcher.name, RAISES)
                        return _old_value(arguments, rows[name])
            return as_stock(holder, arguments, name)

        def assign(arguments: Any, name: str, value: Any) -> None:
            was_there = name in vars(arguments)
            super(holder, arguments).__setattr__(name, value)
            try:  # a context manager would slow each assignment
                if name not in (rows := self.rows(type(arguments))):
                    return
                if not was_there and id(arguments) in self._being_made:
                    self._set_by_class.setdefault(type(arguments), set()).add(name)
                elif patcher.on and not self._is_own(type(arguments), name):
                    _pass_on(arguments, rows[name], value)
            except Exception:
                with fail_safe(patcher.name):
                    raise

        for name, method in {"__getattr__": read, "__setattr__": assign}.items():
            if name not in vars(holder):
                patcher.set(holder, name, method)


def _old_value(arguments: Any, row: Removed) -> Any:
    successor = f" Use {row.new}." if row.new else ""
    messages.say_once(f"The code reads {type(arguments).__name__}.{row.old}, which {row.release} removed.{successor}")
    if row.old == "logging_dir":
        return os.path.join(arguments.output_dir, "runs")
    if row.old in _BACKWARDS:
        return _BACKWARDS[row.old](getattr(arguments, row.new))
    return getattr(arguments, row.new) if row.old in _SAME else row.default


def _pass_on(arguments: Any, row: Removed, value: Any) -> None:
    if not row.new or row.key or (row.old == "warmup_ratio" and arguments.warmup_steps >= 1):
        return  # a number of steps always won over a ratio
    new = translate(row, value, {}, f"{type(arguments).__name__}.{row.old}")
    if not new and row.old in _BACKWARDS and _BACKWARDS[row.old](getattr(arguments, row.new)):  # it is turned off
        new = {row.new: _default(arguments.__dataclass_fields__[row.new])}
    vars(arguments).update(new)


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
