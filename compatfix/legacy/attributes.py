"""Old names as attributes of TrainingArguments: read, assigned, or declared again as a subclass's fields."""

from __future__ import annotations

import dataclasses
import dis
import inspect
import os
import sys
from typing import Any

from compatfix.legacy.renames import Removed, translate
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher

# How the old value follows from its successor's, where it is not simply the same.
_BACKWARDS: dict[str, Any] = {
    "warmup_ratio": lambda steps: steps if 0 < steps < 1 else 0.0,
    "group_by_length": lambda strategy: strategy == "group_by_length",
    "adafactor": lambda optim: optim == "adafactor",
    "include_inputs_for_metrics": lambda included: "inputs" in included,
}
_SAME = ("evaluation_strategy", "no_cuda")


class _OldName:
    """Gives an old attribute's value. A `__getattr__` would do, but it slows the reading of every other attribute."""

    def __init__(self, holder: Any, row: Removed) -> None:
        self._holder, self._row = holder, row

    def __get__(self, arguments: Any, owner: Any) -> Any:
        row, name = self._row, self._row.old
        mixins = super(self._holder, owner if arguments is None else arguments)
        if hasattr(mixins, name):
            return getattr(mixins, name)
        if arguments is None or hasattr(owner, "__getattr__") or not _is_plain_read(sys._getframe(1)):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {name!r}")
        successor = f"it is {row.new} now" if row.new else "it is gone"
        messages.say_once(f"{owner.__name__}.{name} is read, and from transformers {row.since} {successor}.")
        if name == "logging_dir":
            return os.path.join(arguments.output_dir, "runs")
        if name in _BACKWARDS:
            return _BACKWARDS[name](getattr(arguments, row.new))
        return getattr(arguments, row.new) if name in _SAME else row.default


def _names(arguments: Any) -> list[str]:
    """`dir()`, without the old names that were not given."""
    names = object.__dir__(arguments)
    return [name for name in names if not isinstance(inspect.getattr_static(arguments, name, None), _OldName)]


def install(patcher: Patcher, arguments_class: Any, rows: dict[str, Removed]) -> None:
    """Code that looks for the names to tell releases apart, on the class or on an instance, does not find them."""

    def assign(arguments: Any, name: str, value: Any) -> None:
        super(arguments_class, arguments).__setattr__(name, value)
        row = rows.get(name)
        if not (row and row.new and not row.key and patcher.on and name not in arguments.__dataclass_fields__):
            return
        if name == "warmup_ratio" and arguments.warmup_steps >= 1:
            return  # a number of steps always won
        new = translate(row, value, {}, f"{type(arguments).__name__}.{name}")
        if not new and name in _BACKWARDS and _BACKWARDS[name](getattr(arguments, row.new)):  # it is being turned off
            new = {row.new: _default(arguments.__dataclass_fields__[row.new])}
        vars(arguments).update(new)

    def post_init(stock: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> Any:
        fields = arguments.__dataclass_fields__
        for row in (row for name, row in rows.items() if name in fields and row.new in fields):
            # A default of the old field must not beat a successor that was set.
            is_set = getattr(arguments, row.new) != _default(fields[row.new])
            if not is_set or getattr(arguments, row.old) != _default(fields[row.old]):
                given = {row.new: getattr(arguments, row.new)} if is_set else {}
                vars(arguments).update(translate(row, getattr(arguments, row.old), given, type(arguments).__name__))
        return stock(arguments, *args, **kwargs)

    old_names = {name: _OldName(arguments_class, row) for name, row in rows.items()}
    for name, value in {"__dir__": _names, "__setattr__": assign, **old_names}.items():
        if name not in vars(arguments_class):
            patcher.set(arguments_class, name, value)
    patcher.wrap(arguments_class, "__post_init__", post_init)


def _is_plain_read(frame: Any) -> bool:
    """Whether the code says `args.name`. Code that asks with `hasattr` or `getattr` adapts to the release itself."""
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    return steps[-1].opname in ("LOAD_ATTR", "LOAD_METHOD")


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
