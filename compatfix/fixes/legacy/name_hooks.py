"""The hooks that the fixes for vanished names share."""

from __future__ import annotations

from types import ModuleType

from compatfix.core.record import Hook
from compatfix.runtime.patching import Patcher


def _answer(patcher: Patcher, module: ModuleType) -> None:
    from compatfix.legacy import imports

    imports.answer_for(patcher, module)


def _add_members(patcher: Patcher, module: ModuleType) -> None:
    from compatfix.legacy import imports

    imports.add_members(patcher, module)


def hooks(package: str, modules: tuple[str, ...], members: tuple[str, ...] = ()) -> tuple[Hook, ...]:
    """For a package, its modules that have lost names, and those whose classes have lost members.

    They are listed so that `apply()` need not load the table. Lazy modules are covered by their package.
    """
    named = [Hook(package, _answer), *(Hook(f"{package}.{module}", _answer) for module in modules)]
    return (*named, *(Hook(f"{package}.{module}", _add_members) for module in members))
