"""One probe a fix, in a module named after its id. Probes import torch, and run only in a child process.

A probe's `probe()` runs the real libraries on a tiny model and returns a Finding. It does not know whether the fix
is applied. An exception that it does not expect makes it inconclusive.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Finding(NamedTuple):
    """Whether the bug showed, and what was measured."""

    broken: bool
    measured: str


def crash(action: Callable[[], Any], *symptoms: str) -> str | None:
    """The error of an action, if its text holds one of the symptoms. Any other error is raised."""
    try:
        action()
    except Exception as error:
        for line in str(error).splitlines():
            if any(symptom in line for symptom in symptoms):
                return f"{type(error).__name__}: {line.strip()[:140]}"
        raise
    return None


def crashes(action: Callable[[], Any], symptom: str, otherwise: str) -> Finding:
    """Broken if the action fails with the symptom."""
    error = crash(action, symptom)
    return Finding(error is not None, error or otherwise)


def any_of(faults: dict[str, str | None], otherwise: str) -> Finding:
    """Broken if any of several cases has something wrong to report."""
    wrong = [f"{case}: {fault}" for case, fault in faults.items() if fault]
    return Finding(bool(wrong), "; ".join(wrong) or otherwise)
