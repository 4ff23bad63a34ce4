"""A folder of runs, as a sweep of settings leaves it: a line for each."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from compatfix.core.versions import Stack
from compatfix.doctor.folders import concerns, folder, run
from compatfix.doctor.folders.concerns import HIT, Concern
from compatfix.doctor.sources.files import BadInput
from compatfix.doctor.terminal import printable, show

_MOST = 2000  # folders


class Line(NamedTuple):
    """`error` says why a run could not be read."""

    name: str
    found: list[Concern]
    error: str = ""

    @property
    def hits(self) -> list[str]:
        """The ids of the faults that hit it."""
        return [one.fix.id for one in self.found if one.verdict == HIT]


def runs_in(path: str) -> list[str]:
    """The names of the runs in it. A folder that holds code is a project, whatever else it has."""
    entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    if any(entry.name.lower().endswith((".py", ".ipynb")) for entry in entries):
        return []
    folders = [entry for entry in entries if entry.is_dir() and os.access(entry, os.R_OK)]
    if len(folders) > _MOST:
        raise BadInput(f"{path} has more than {_MOST:,} folders. Name one of them")
    return [entry.name for entry in folders if folder.is_run(entry.path)]


def judged(path: str, name: str, given: Stack) -> Line:
    """One damaged run does not hide the others."""
    try:
        return Line(name, concerns.find(run.parts(folder.read(os.path.join(path, name)), given)))
    except BadInput as error:
        return Line(name, [], str(error))


def as_json(lines: list[Line]) -> dict[str, Any]:
    """Described in docs/doctor.md."""
    entries = [
        {
            "name": one.name,
            "concerns": [{"id": each.fix.id, "verdict": each.verdict} for each in one.found],
            "error": printable(one.error) or None,
        }
        for one in lines
    ]
    return {"schema": 1, "runs": entries}


def as_text(lines: list[Line]) -> None:
    """For a person."""
    for line in lines:
        doubts = len(line.found) - len(line.hits)
        verdict = f"hit by {', '.join(line.hits)}" if line.hits else "no hit"
        verdict = f"cannot be read: {line.error}" if line.error else verdict + f"; {doubts} may have" * bool(doubts)
        show(f"{line.name}: {verdict}", colour="red" if line.hits or line.error else "", hanging=2)
    show("For the detail, give doctor one of these folders.")
