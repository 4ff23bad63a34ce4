"""Which rows of the tables of keywords concern a class of arguments."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from compatfix.core import messages
from compatfix.legacy import renames


def _from_trl(cls: type) -> list[str]:
    return [parent.__name__ for parent in cls.__mro__ if parent.__module__.startswith("trl.")]


def rows_of(cls: type) -> dict[str, renames.Removed]:
    """The keywords that the class or a parent has lost by the imported release."""
    is_training = any(parent.__module__ == "transformers.training_args" for parent in cls.__mro__)
    rows = renames.in_this_release(renames.ARGUMENTS) if is_training else {}
    for name in _from_trl(cls):
        from compatfix.legacy.trl_keywords import CONFIGS

        rows.update(renames.in_this_release(CONFIGS.get(name, ())))
    return rows


def earlier_defaults(cls: Any, old: Iterable[str], given: Container[str]) -> dict[str, Any]:
    """For one of TRL's configs that is given old keywords: the changed defaults that the caller relied on."""
    if not _from_trl(cls):
        return {}
    from compatfix.legacy.trl_keywords import EARLIER_DEFAULTS

    fields, found = getattr(cls, "__dataclass_fields__", {}), {}
    for name, value in (pair for keyword in old for pair in EARLIER_DEFAULTS.get(keyword, {}).items()):
        home = next(
            (parent for parent in cls.__mro__ if name in vars(parent)), object
        )  # a subclass's own default stays
        if (
            name in fields
            and name not in given
            and home.__module__.startswith("trl.")
            and fields[name].default != value
        ):
            found[name] = value
    if "activation_checkpointing" in given:  # today's spelling of the same option
        found.pop("gradient_checkpointing", None)
    if found:
        listed = ", ".join(f"{name}={value!r}" for name, value in found.items())
        messages.say_once(
            f"{cls.__name__} got a keyword of an older TRL, so it uses that release's defaults: {listed}."
        )
    return found
