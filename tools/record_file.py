"""Writes the records as data, for the catalogue. `python -m tools.fix_table` calls it."""

from __future__ import annotations

import json
from importlib import import_module
from pathlib import Path

from compatfix.core.record import Fix
from compatfix.fixes import SUBJECTS

FILE = Path(__file__).parents[1] / "compatfix" / "core" / "records.json"


def in_modules() -> dict[str, Fix]:
    """Each record as it is written in its module, by its place under `fixes`."""
    places = (f"{one}.{name}" for one in SUBJECTS for name in import_module(f"compatfix.fixes.{one}").MODULES)
    return {place: import_module(f"compatfix.fixes.{place}").FIX for place in places}


def text() -> str:
    """A record a line. Of its hooks, only the modules are kept."""
    lines = []
    for place, fix in in_modules().items():
        row = {**fix._asdict(), "hooks": list(dict.fromkeys(hook.module for hook in fix.hooks))}
        lines.append(f'"{place}": {json.dumps(row)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"
