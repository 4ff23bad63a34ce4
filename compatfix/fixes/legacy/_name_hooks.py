"""The hooks that the fixes for vanished names share."""

from __future__ import annotations

from compatfix.core.fix import Hook
from compatfix.legacy import imports


def hooks(package: str, modules: tuple[str, ...], members: tuple[str, ...] = ()) -> tuple[Hook, ...]:
    """For a package, its modules that have lost names, and those whose classes have lost members.

    They are listed so that `apply()` need not load the table. Lazy modules are covered by their package.
    """
    named = [
        Hook(package, imports.answer_for),
        *(Hook(f"{package}.{module}", imports.answer_for) for module in modules),
    ]
    return (*named, *(Hook(f"{package}.{module}", imports.add_members) for module in members))
