"""Each recorded process appends its calls to a file as they end, so they outlast a crash, Ctrl-C or `os._exit`."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import compatfix
from compatfix.comparing import NAME, SCHEMA
from compatfix.comparing.calls import CRASH, Entry
from compatfix.core import versions
from compatfix.core.state import process

_BYTES = 3 * 2**19  # of calls. With its indentation, a record then stays below what `reading` accepts.


class Journal:
    """One process's. It `is_full` once a call did not fit."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"calls-{time.time_ns():020}-{os.getpid()}.jsonl"
        self._state: dict[str, Any] = {}
        self._size, self.is_full = 0, False

    def add(self, call: Entry) -> None:
        """With the releases and the fixes in force, if those have changed."""
        self._note_state()
        self._size += self.note(call=call)
        self.is_full = self._size > _BYTES

    def add_crash(self, error: str, place: str) -> None:
        """Once transformers is imported, that is worth a record even before the first call."""
        if versions.loaded("transformers"):
            self._note_state()
        self.note(error=error, place=place)

    def _note_state(self) -> None:
        state = {
            "packages": {name: version for name in versions.PACKAGES if (version := versions.loaded(name))},
            "applied": sorted(process.applied),
            "mended": sorted(process.proofs),
        }
        if state != self._state:
            self._state = state
            self.note(state=state)

    def note(self, **line: object) -> int:
        """Append one line, and give its length."""
        with self._file.open("a", encoding="ascii") as file:
            return file.write(json.dumps(line) + "\n")


def collect(folder: Path, status: int) -> dict[str, Any] | None:
    """The record of a command that has ended: its trace if it trained, and the calls of all its processes."""
    calls, state, error, place, size = [], dict[str, Any](), "", "", 0
    for file in sorted(folder.glob("calls-*.jsonl")):
        for text in file.read_text(encoding="ascii").splitlines():
            with suppress(ValueError):  # the process was killed as it wrote
                line = json.loads(text)
                state, error, place = line.get("state", state), line.get("error", error), line.get("place", place)
                if "call" in line and size <= _BYTES:
                    calls.append(line["call"])
                    size += len(text) + 1
    if status and error and state:
        calls.append({"place": place, "what": CRASH, "stage": CRASH})
    if (folder / NAME).is_file():
        record: dict[str, Any] = json.loads((folder / NAME).read_bytes())
    elif calls:
        part = {"compatfix": compatfix.__version__, **state, "warnings": []}
        record = {"private": True, "schema": SCHEMA, **part, "parts": [part]}
        del record["applied"]
    else:
        return None
    return {**record, "status": status, "error": error if status else "", "is_cut": size > _BYTES, "calls": calls}
