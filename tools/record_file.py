"""Writes the records as data, for doctor. `python -m tools.fix_table` calls it."""

from __future__ import annotations

import json
from pathlib import Path

from compatfix.core.catalogue import FIXES

FILE = Path(__file__).parents[1] / "compatfix" / "doctor" / "records.json"


def text() -> str:
    """A record a line. Of its hooks, doctor needs only that there is one."""
    rows = ({**fix._asdict(), "hooks": [hook.module for hook in fix.hooks[:1]]} for fix in FIXES)
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
