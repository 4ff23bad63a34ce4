"""The code that a model's folder holds beside its weights."""

from __future__ import annotations

import os

from compatfix.core.versions import Stack
from compatfix.doctor.scripts import blockers, code, local
from compatfix.doctor.scripts.blockers import Findings


def examine(folder: str, stack: Stack) -> Findings | None:
    """For what `auto_map` names and the .py files beside it, with their imports. None if the folder has no code."""
    unread: list[str] = []
    names = sorted(name for name in os.listdir(folder) if name.endswith(".py") and not name.startswith("."))
    paths = [*local.mapped(folder, unread), *(os.path.normpath(os.path.join(folder, name)) for name in names)]
    return blockers.find(code.read_all(paths, unread), stack) if paths or unread else None
