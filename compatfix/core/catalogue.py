"""Every fix. Each is a module under `fixes` with a `FIX` record, and is found there.

`apply()` must not import them all, so it reads `INDEX`: what decides whether and when each is needed, which
`python -m tools.fix_table` copies from the records. A fix that the index does not have yet is imported.
"""

from __future__ import annotations

import json
import os
import pkgutil
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any

from compatfix.core import order
from compatfix.core.fix import Fix, Hook
from compatfix.core.invariants import INVARIANTS
from compatfix.core.versions import Span
from compatfix.errors import UnknownFixError

_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "fixes")
INDEX_FILE = os.path.join(_FOLDER, "index.json")


def _places() -> Iterator[str]:
    """Such as "data.data_seed". A module whose name begins with an underscore is a helper."""
    if not os.path.isdir(_FOLDER):  # the package is in a zip file
        yield from _ENTRIES
        return
    for subject in filter(str.isalpha, os.listdir(_FOLDER)):
        names = (name.removesuffix(".py") for name in os.listdir(os.path.join(_FOLDER, subject)))
        yield from (f"{subject}.{name}" for name in names if name.isidentifier() and not name.startswith("_"))


_ENTRIES = json.loads(pkgutil.get_data("compatfix.fixes", "index.json") or "")  # by place
PLACES = {place.partition(".")[2].replace("_", "-"): place for place in sorted(_places())}
# A fix's probe has the same place under `probes` as its module under `fixes`.
MODULES = {fix_id: f"compatfix.fixes.{place}" for fix_id, place in PLACES.items()}
PROBES = {fix_id: f"compatfix.probes.{place}" for fix_id, place in PLACES.items()}


def load(fix_id: str) -> Fix:
    """The whole record, with its code."""
    fix: Fix = import_module(MODULES[fix_id]).FIX
    return fix


@cache
def records() -> dict[str, Fix]:
    """All of them, by id."""
    return {fix_id: load(fix_id) for fix_id in MODULES}


def entry(fix: Fix) -> list[Any]:
    """What the index keeps of a record."""
    due = list(dict.fromkeys((hook.module, hook.when) for hook in fix.hooks))
    return [fix.kind, fix.affects, due, fix.requires, fix.beyond_repair, fix.advice, fix.changes_numbers]


def _outline(
    fix_id: str, kind: str, affects: Any, due: Any, requires: Any, beyond: Any, advice: str, changes: bool
) -> Fix:
    def spans(packages: dict[str, Any]) -> dict[str, Span]:
        return {package: Span(*ends) for package, ends in packages.items()}

    hooks = tuple(Hook(module, print, when=tuple(when)) for module, when in due)  # they only tell when it is due
    outline = Fix(fix_id, "", "", "", "", "", tuple(map(spans, affects)), hooks, tuple(requires), kind)
    return outline._replace(beyond_repair=beyond and spans(beyond), advice=advice, changes_numbers=changes)


def _index() -> dict[str, Fix]:
    in_order = sorted(PLACES.items(), key=lambda pair: order.rank("loss_function", pair[0]))
    return {name: _outline(name, *_ENTRIES[place]) if place in _ENTRIES else load(name) for name, place in in_order}


INDEX = _index()


def checked(fix_id: str) -> str:
    """The id, or an error that names the closest one."""
    if isinstance(fix_id, str) and fix_id in INDEX:
        return fix_id
    import difflib

    text = str(fix_id).lower().replace("_", "-")
    holding = [known for known in (*INDEX, *INVARIANTS) if text in known]
    closest = difflib.get_close_matches(text, holding or [*INDEX, *INVARIANTS], n=1, cutoff=0)[0]
    raise UnknownFixError(f"unknown fix id {fix_id!r}; did you mean {closest!r}?")


def with_requirements(fix_ids: Iterable[str]) -> set[str]:
    """These fixes, and all that they require."""
    return {needed for fix_id in fix_ids for needed in (fix_id, *with_requirements(INDEX[fix_id].requires))}


def ids(given: Iterable[str], invariants: bool = False) -> list[str]:
    """Checked fix ids, and if wanted the names of `invariants`, from a collection or a string that lists them."""
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    return [name if invariants and isinstance(name, str) and name in INVARIANTS else checked(name) for name in names]
