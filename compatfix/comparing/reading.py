"""Reads `compatfix.json`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

from compatfix.comparing import NAME, SCHEMA
from compatfix.errors import CompatfixError

_LIMIT = 4 * 2**20  # bytes


def read(path: Path, name: str = NAME) -> dict[str, Any]:
    """A record, or an error that says why the file, which it calls `name`, is none."""
    if path.stat().st_size > _LIMIT:
        raise CompatfixError(f"{name} is larger than {_LIMIT // 2**20} MiB")
    try:
        record = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CompatfixError(f"{name} is not JSON: {error}") from error
    if not isinstance(record, dict) or type(record.get("schema")) is not int:
        raise CompatfixError(f"{name} has no schema number")
    if record["schema"] > SCHEMA:
        raise CompatfixError(f"{name} has schema {record['schema']}, which needs a newer compatfix")
    parts = record.get("parts")
    if not parts:
        raise CompatfixError(f"{name} has no parts")
    if not isinstance(parts, list) or not all(map(_is_part, [record, *parts])):
        raise CompatfixError(f"{name} has a value of the wrong type")
    return record


def _is_part(part: object) -> bool:
    if not isinstance(part, dict) or not isinstance(part.get("packages", {}), dict):
        return False
    lists = [part.get(key, []) for key in ("applied", "aside", "mended", "warnings")]
    return all(isinstance(one, list) and all(isinstance(text, str) for text in one) for one in lists)


class Run(NamedTuple):
    """A record, and its `part` that has a trace if it `is_traced`, or else its last."""

    file: Path
    record: dict[str, Any]
    part: dict[str, Any]
    is_traced: bool


def run_at(path: Path) -> Run:
    """Of a record, a checkpoint or a run's folder. Each error names the file."""
    file = path
    try:
        file = _in_folder(path) if path.is_dir() else path
        if file.exists() and not file.is_file():
            raise CompatfixError("it is not a plain file")
        record = read(file, "it")
    except (OSError, CompatfixError) as error:
        raise CompatfixError(f"{file}: {getattr(error, 'strerror', None) or error}") from error
    part = next(
        (one for one in record["parts"] if isinstance(one.get("trace"), dict) and one["trace"].get("steps")), None
    )
    if part is None and not record.get("calls"):
        raise CompatfixError(
            f"{file} has no trace of the first steps, which a run has from compatfix 1.3 once it takes one. It was "
            f"written by {str(record.get('compatfix'))[:20]}. Record the script with `compatfix run --record`"
        )
    return Run(file, record, part or record["parts"][-1], part is not None)


def _in_folder(folder: Path) -> Path:
    """Its own, or else that of its last checkpoint."""
    steps = {one.parent.name.rpartition("-")[2]: one for one in folder.glob(f"checkpoint-*/{NAME}")}
    ordered = [steps[step] for step in sorted(filter(str.isdecimal, steps), key=int, reverse=True)]
    if file := next((one for one in (folder / NAME, *ordered) if one.is_file()), None):
        return file
    raise CompatfixError(
        f"it holds no {NAME}, and nor do its checkpoints. Record the script with `compatfix run --record`"
    )
