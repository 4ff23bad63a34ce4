"""The hooks that the fixes for vanished names share."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from compatfix.core.fix import Hook
from compatfix.core.patching import Patcher
from compatfix.legacy import imports


def _at_once(module: str, patch: Callable[[Patcher, ModuleType], None]) -> Hook:
    return Hook(module, patch, when=(module,))


def hooks(package: str, modules: tuple[str, ...], members: tuple[str, ...] = ()) -> tuple[Hook, ...]:
    """For a package, its modules that have lost names, and those whose classes have lost members.

    They are listed so that `apply()` need not load the table. Lazy modules are covered by their package.
    """
    named = [
        Hook(package, imports.answer_for),
        *(_at_once(f"{package}.{module}", imports.answer_for) for module in modules),
    ]
    return (*named, *(_at_once(f"{package}.{module}", imports.add_members) for module in members))
