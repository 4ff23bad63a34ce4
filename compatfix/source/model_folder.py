"""The code that a model's folder holds beside its weights."""

from __future__ import annotations

import os

from compatfix.core.versions import Stack
from compatfix.source import blockers, code, local
from compatfix.source.blockers import Findings

_WEIGHTS = (".safetensors", "pytorch_model.bin", ".index.json")


def is_model(folder: str) -> bool:
    """Whether a folder with a config is a saved model. A project can have a config.json beside its scripts too."""
    return any(local.auto_maps(folder)) or any(name.endswith(_WEIGHTS) for name in os.listdir(folder))


def examine(folder: str, stack: Stack, was_trained: bool) -> Findings | None:
    """For what `auto_map` names, with its imports. None if the folder has no code.

    Other .py files count too, unless Trainer wrote the folder: those are the scripts of the run, and not the model's.
    """
    unread: list[str] = []
    paths = list(local.mapped(folder, unread))
    if not was_trained:
        names = sorted(name for name in os.listdir(folder) if name.endswith(".py") and not name.startswith("."))
        paths += [os.path.normpath(os.path.join(folder, name)) for name in names]
    return blockers.find(code.read_all(paths, unread), stack) if paths or unread else None
