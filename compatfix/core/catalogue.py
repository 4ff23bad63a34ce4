"""Every fix. Patches are installed in this order, so a later one wraps an earlier one.

The records are read as data, so that doctor imports no patch, and `apply()` only those that the stack needs.
`tools/record_file.py` writes the file from the fixes' modules, and a test keeps the two alike.
"""

from __future__ import annotations

import importlib
import json
import os
import pkgutil
from collections.abc import Iterable
from typing import Any

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.errors import UnknownFixError


def _left_out(patcher: object, module: object) -> None:
    raise NotImplementedError("a record has its patches only after `catalogue.with_patches`")


def _spans(spans: dict[str, Any]) -> dict[str, Span]:
    return {package: Span(*ends) for package, ends in spans.items()}


def _record(row: dict[str, Any]) -> Fix:
    row["affects"] = tuple(map(_spans, row["affects"]))
    row["hooks"] = tuple(Hook(module, _left_out) for module in row["hooks"])
    row["requires"] = tuple(row["requires"])
    row["beyond_repair"] = row["beyond_repair"] and _spans(row["beyond_repair"])
    return Fix(**row)


_ROWS = json.loads(pkgutil.get_data("compatfix.core", "records.json") or b"")
_BY_PLACE = {place: _record(row) for place, row in _ROWS.items()}

FIXES = tuple(_BY_PLACE.values())
BY_ID = {fix.id: fix for fix in FIXES}
# A fix's probe has the same place under `probes` as its module under `fixes`.
MODULES = {fix.id: f"compatfix.fixes.{place}" for place, fix in _BY_PLACE.items()}
PROBES = {fix.id: f"compatfix.probes.{place}" for place, fix in _BY_PLACE.items()}


def with_patches(fix: Fix) -> Fix:
    """The record as its module has it, with hooks that can be installed."""
    whole: Fix = importlib.import_module(MODULES[fix.id]).FIX
    return whole


def find(fix_id: str) -> Fix:
    """The fix with this id, or an error that names the closest one."""
    if isinstance(fix_id, str) and fix_id in BY_ID:
        return BY_ID[fix_id]
    import difflib

    text = str(fix_id).lower().replace("_", "-")
    holding = [known for known in BY_ID if text in known]
    closest = difflib.get_close_matches(text, holding or BY_ID, n=1, cutoff=0)[0]
    raise UnknownFixError(f"unknown fix id {fix_id!r}; did you mean {closest!r}?")


def with_requirements(fix_ids: Iterable[str]) -> set[str]:
    """These fixes, and all that they require."""
    return {one for fix_id in fix_ids for one in (fix_id, *with_requirements(BY_ID[fix_id].requires))}


def ids(given: Iterable[str]) -> list[str]:
    """Checked fix ids, from a collection or from a string that lists them."""
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    return [find(name).id for name in names]


def excluded_by_environment() -> dict[str, str]:
    """The fixes that COMPATFIX_DISABLE and COMPATFIX_EXCLUDE turn off, each with the reason."""
    if os.environ.get("COMPATFIX_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return dict.fromkeys(BY_ID, "by COMPATFIX_DISABLE")
    return dict.fromkeys(ids(os.environ.get("COMPATFIX_EXCLUDE", "")), "by COMPATFIX_EXCLUDE")
