"""Every fix. Patches are installed in this order, so a later one wraps an earlier one."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from importlib import import_module

from compatfix.core.invariants import INVARIANTS
from compatfix.core.record import Fix
from compatfix.errors import UnknownFixError
from compatfix.fixes import SUBJECTS

_PLACES = [f"{subject}.{name}" for subject in SUBJECTS for name in import_module(f"compatfix.fixes.{subject}").MODULES]

FIXES: tuple[Fix, ...] = tuple(import_module(f"compatfix.fixes.{place}").FIX for place in _PLACES)
BY_ID = {fix.id: fix for fix in FIXES}
# A fix's probe has the same place under `probes` as its module under `fixes`.
MODULES = {fix.id: f"compatfix.fixes.{place}" for fix, place in zip(FIXES, _PLACES)}
PROBES = {fix.id: f"compatfix.probes.{place}" for fix, place in zip(FIXES, _PLACES)}


def find(fix_id: str) -> Fix:
    """The fix with this id, or an error that names the closest one."""
    if isinstance(fix_id, str) and fix_id in BY_ID:
        return BY_ID[fix_id]
    text = str(fix_id).lower().replace("_", "-")
    holding = [known for known in (*BY_ID, *INVARIANTS) if text in known]
    closest = difflib.get_close_matches(text, holding or [*BY_ID, *INVARIANTS], n=1, cutoff=0)[0]
    raise UnknownFixError(f"unknown fix id {fix_id!r}; did you mean {closest!r}?")


def with_requirements(fix_ids: Iterable[str]) -> set[str]:
    """These fixes, and all that they require."""
    return {one for fix_id in fix_ids for one in (fix_id, *with_requirements(BY_ID[fix_id].requires))}


def ids(given: Iterable[str], invariants: bool = False) -> list[str]:
    """Checked fix ids, and if wanted the names of `invariants`, from a collection or a string that lists them."""
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    return [name if invariants and name in INVARIANTS else find(name).id for name in names]


def excluded_by_environment() -> dict[str, str]:
    """The fixes and invariants that COMPATFIX_DISABLE and COMPATFIX_EXCLUDE turn off, each with the reason."""
    if os.environ.get("COMPATFIX_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return dict.fromkeys(BY_ID, "by COMPATFIX_DISABLE")
    return dict.fromkeys(ids(os.environ.get("COMPATFIX_EXCLUDE", ""), invariants=True), "by COMPATFIX_EXCLUDE")
