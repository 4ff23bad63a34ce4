"""Writes `compatfix.json`. Beside weights, which get uploaded, it holds only what `privacy` allows."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import compatfix
from compatfix.comparing import NAME, RECORD, SCHEMA, privacy, reading
from compatfix.core import messages, models, versions
from compatfix.core.state import Facts, process
from compatfix.files.formats import json_files
from compatfix.training.runs.loop import Loop


def is_wanted() -> bool:
    """Whether COMPATFIX_RECORD leaves it on."""
    return os.environ.get("COMPATFIX_RECORD", "").strip().lower() not in ("0", "false", "no", "off")


class History:
    """One model's runs: the parts before the latest as they were recorded, and the facts of the latest."""

    def __init__(self, earlier: list[dict[str, Any]], facts: Facts, resumed: bool) -> None:
        self.earlier, self.facts, self.resumed = earlier, facts, resumed
        self.first_step = 0
        self.traced: dict[str, Any] = {}  # the trace and the settings, unless an earlier part has them

    def part(self, loop: Loop) -> dict[str, Any]:
        """The latest run's entry in `parts`."""
        facts = self.facts.settled()
        return {
            "compatfix": compatfix.__version__,
            "packages": {name: version for name, version in versions.installed().items() if version},
            "first_step": self.first_step,
            "last_step": loop.step,
            "resumed": self.resumed,
            "applied": sorted(set(process.applied) - set(facts.aside)),
            "aside": sorted(facts.aside),
            "mended": sorted(facts.acted),
            "warnings": list(facts.alarms),
            "architecture": type(models.unwrap(loop.model)).__name__,
            "loop": loop.name,
            "engine": loop.engine,
            "ranks": loop.accelerator.num_processes,
            "gpus_in_process": loop.gpus,
            "gradient_accumulation_steps": loop.accumulation,
            "loss": facts.loss or None,
            **({} if any("trace" in one for one in self.earlier) else self.traced),
        }

    def parts(self, loop: Loop) -> list[dict[str, Any]]:
        """Oldest first."""
        return [*self.earlier, self.part(loop)]


def _record(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "compatfix": parts[-1]["compatfix"],
        "packages": parts[-1]["packages"],
        "mended": sorted({one for part in parts for one in part.get("mended", ())}),
        "warnings": list(dict.fromkeys(one for part in parts for one in part.get("warnings", ()))),
        "parts": parts,
    }


def parts_in(checkpoint: Path) -> list[dict[str, Any]]:
    """Without a readable record, one part of which nothing is known."""
    with suppress(OSError, compatfix.CompatfixError):
        return list(reading.read(checkpoint / NAME)["parts"])
    return [{"compatfix": None}]


def write(loop: Loop, history: History | None, folder: Path) -> None:
    """On the saving rank, replace the record beside some weights."""
    from compatfix.comparing import settings

    with _reporting_failure():
        # Without a history nothing was trained here, so an earlier run's record says more.
        if loop.saves and (history is not None or not (folder / NAME).exists()):
            parts, keys = (history or History([], process.facts, False)).parts(loop), settings.library_keys(loop)
            _replace(folder, _record([privacy.public(part, keys) for part in parts]))
            messages.helped(RECORD)


def write_private(loop: Loop, history: History, folder: Path) -> None:
    """The whole record, for `run --record` and `try`."""
    with _reporting_failure():
        if loop.saves:
            imported = [name for name in versions.PACKAGES if name in sys.modules]
            parts = [{**part, "imported": imported} for part in history.parts(loop)]
            _replace(folder, {"private": True, **_record(parts)})


def _replace(folder: Path, record: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    json_files.replace(folder / NAME, (json.dumps(record, indent=1) + "\n").encode())


@contextmanager
def _reporting_failure() -> Iterator[None]:
    """It ends no run and no save."""
    try:
        yield
    except Exception as error:
        messages.say_once(f"{NAME} could not be written ({RECORD}): {type(error).__name__}.", any_rank=True)
