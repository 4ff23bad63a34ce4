"""Old names as attributes of TrainingArguments: read, assigned, or declared again as a subclass's fields."""

from __future__ import annotations

import dataclasses
from typing import Any

from ... import notices
from ...patching import Patcher
from .renames import Removed, translate

# How the old value follows from its successor's, where it is not simply the same.
_BACKWARDS: dict[str, Any] = {
    "warmup_ratio": lambda steps: steps if 0 < steps < 1 else 0.0,
    "group_by_length": lambda strategy: strategy == "group_by_length",
    "adafactor": lambda optim: optim == "adafactor",
    "include_inputs_for_metrics": lambda included: "inputs" in included,
}
_SAME = ("evaluation_strategy", "no_cuda")


def install(patcher: Patcher, arguments_class: Any, rows: dict[str, Removed]) -> None:
    """The names exist on instances only, so code that looks at the class to tell releases apart is not misled."""

    def read(arguments: Any, name: str) -> Any:
        row = rows.get(name)
        if row is None or not patcher.on:
            raise AttributeError(f"{type(arguments).__name__!r} object has no attribute {name!r}")
        successor = f"it is {row.new} now" if row.new else "it is gone"
        notices.say_once(f"{type(arguments).__name__}.{name} is read, and from transformers {row.since} {successor}.")
        if name in _BACKWARDS:
            return _BACKWARDS[name](getattr(arguments, row.new))
        return getattr(arguments, row.new) if name in _SAME else row.default

    def assign(arguments: Any, name: str, value: Any) -> None:
        super(arguments_class, arguments).__setattr__(name, value)
        row = rows.get(name)
        if row and row.new and not row.key and patcher.on and name not in arguments.__dataclass_fields__:
            vars(arguments).update(translate(row, value, {}, f"{type(arguments).__name__}.{name}"))

    def post_init(stock: Any, arguments: Any, /, *args: Any, **kwargs: Any) -> Any:
        fields = arguments.__dataclass_fields__
        for row in (row for name, row in rows.items() if name in fields and row.new in fields):
            # A default of the old field must not beat a successor that was set.
            is_set = getattr(arguments, row.new) != _default(fields[row.new])
            if not is_set or getattr(arguments, row.old) != _default(fields[row.old]):
                given = {row.new: getattr(arguments, row.new)} if is_set else {}
                vars(arguments).update(translate(row, getattr(arguments, row.old), given, type(arguments).__name__))
        return stock(arguments, *args, **kwargs)

    for name, method in (("__getattr__", read), ("__setattr__", assign)):
        if name not in vars(arguments_class):
            patcher.set(arguments_class, name, method)
    patcher.wrap(arguments_class, "__post_init__", post_init)


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
