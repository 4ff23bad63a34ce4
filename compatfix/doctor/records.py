"""The records as data. Importing every fix with its patch, and wrapt with them, would double doctor's time.

`tools/record_file.py` writes the file from the catalogue, and a test keeps the two alike.
"""

from __future__ import annotations

import json
import os
from typing import Any

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span

FILE = os.path.join(os.path.dirname(__file__), "records.json")


def _left_out(patcher: object, module: object) -> None:
    raise NotImplementedError("the patches are in compatfix.core.catalogue")


def _spans(spans: dict[str, Any]) -> dict[str, Span]:
    return {package: Span(*ends) for package, ends in spans.items()}


def _record(row: dict[str, Any]) -> Fix:
    row["affects"] = tuple(map(_spans, row["affects"]))
    row["hooks"] = tuple(Hook(module, _left_out) for module in row["hooks"])
    row["requires"] = tuple(row["requires"])
    row["beyond_repair"] = row["beyond_repair"] and _spans(row["beyond_repair"])
    return Fix(**row)


with open(FILE, "rb") as _file:
    FIXES = tuple(map(_record, json.load(_file)))
