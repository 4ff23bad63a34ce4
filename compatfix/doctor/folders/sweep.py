"""Several folders, named one by one or left by a sweep of settings: a line for each."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from compatfix.core.terminal import printable, show
from compatfix.core.versions import Stack
from compatfix.doctor import portability
from compatfix.doctor.folders import concerns, folder, run
from compatfix.doctor.folders.concerns import HIT, Concern
from compatfix.errors import CompatfixError
from compatfix.files.formats.portability import holds_a_model
from compatfix.source import model_folder
from compatfix.source.files import BadInput

_MOST = 2000  # folders


class Line(NamedTuple):
    """`error` says why a folder could not be read."""

    name: str
    found: list[Concern]
    error: str = ""
    loading: portability.Answer | None = None
    code_stops: bool = False  # the model's own code needs something that apply() does not restore

    @property
    def fails(self) -> bool:
        """Whether doctor would exit 1 for this folder alone."""
        return bool(self.hits or self.code_stops or (self.loading and self.loading.problems))

    @property
    def hits(self) -> list[str]:
        """The ids of the bugs that hit it."""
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


def judged(path: str, name: str, given: Stack, stack: Stack) -> Line:
    """One damaged folder does not hide the others. `given` is what -r names, and `stack` that or what is installed."""
    try:
        if not os.path.isdir(path) or not (folder.is_run(path) or holds_a_model(Path(path))):
            raise BadInput("it is neither a run's folder nor a saved model")
        was_trained = folder.is_trainers(path)
        loading = (
            portability.answer(Path(path), given) if portability.is_asked(Path(path), was_trained, given) else None
        )
        found = concerns.find(run.parts(folder.read(path), given)) if was_trained or not loading else []
        code = model_folder.examine(path, stack, was_trained)
        return Line(name, found, "", loading, bool(code and code.stops))
    except CompatfixError as error:
        return Line(name, [], str(error))


def as_json(lines: list[Line]) -> dict[str, Any]:
    """Described in docs/doctor.md."""
    entries = [
        {
            "name": line.name,
            "concerns": [{"id": each.fix.id, "verdict": each.verdict} for each in line.found],
            "error": printable(line.error) or None,
            **(portability.as_json(line.loading) if line.loading else {}),
        }
        for line in lines
    ]
    return {"schema": 1, "runs": entries}


def _verdict(line: Line) -> str:
    if line.error:
        return f"cannot be read: {line.error}"
    parts, doubts = ["its own code has a blocker"] * line.code_stops, len(line.found) - len(line.hits)
    if line.loading:
        parts.append(f"{portability.verdict(line.loading)} on {line.loading.where}")
    if line.found or not line.loading:
        parts.append(f"affected by {', '.join(line.hits)}" if line.hits else "no known bug found")
    return "; ".join(parts + [f"{doubts} could not be checked"] * bool(doubts))


def as_text(lines: list[Line]) -> None:
    """For a person."""
    for line in lines:
        show(f"{line.name}: {_verdict(line)}", colour="red" if line.fails or line.error else "", hanging=2)
    show("For the details, give doctor one of these folders.")
