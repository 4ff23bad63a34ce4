"""Reads `compatfix.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from compatfix.errors import CompatfixError
from compatfix.record import NAME, SCHEMA

_LIMIT = 4 * 2**20  # bytes


def read(path: Path) -> dict[str, Any]:
    """A record, or an error that says why the file is none."""
    if path.stat().st_size > _LIMIT:
        raise CompatfixError(f"{NAME} is larger than {_LIMIT // 2**20} MiB")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CompatfixError(f"{NAME} is not JSON: {error}") from error
    if not isinstance(record, dict) or type(record.get("schema")) is not int:
        raise CompatfixError(f"{NAME} has no schema number")
    if record["schema"] > SCHEMA:
        raise CompatfixError(f"{NAME} has schema {record['schema']}, which needs a newer compatfix")
    parts = record.get("parts")
    if not parts:
        raise CompatfixError(f"{NAME} has no parts")
    if not isinstance(parts, list) or not all(map(_is_part, [record, *parts])):
        raise CompatfixError(f"{NAME} has a value of the wrong type")
    return record


def _is_part(part: object) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("packages", {}), dict):
        return False
    lists = [part.get(key, []) for key in ("applied", "aside", "mended", "warnings")]
    return all(isinstance(one, list) and all(isinstance(text, str) for text in one) for one in lists)
