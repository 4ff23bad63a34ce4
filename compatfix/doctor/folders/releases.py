"""What the source of each transformers release says, for a run whose release is not installed.

`tools/release_facts.py` writes the file. Each of its tables maps a history, such as "4.46.0=m 5.0.0=k", to the names
that have it.
"""

from __future__ import annotations

import json
from collections.abc import Collection
from functools import cache
from pathlib import Path

from compatfix.core.releases import RELEASES
from compatfix.core.versions import release

FILE = Path(__file__).with_suffix(".json")

# A model's loss is divided by the window's count; or it is a mean; or a mean that Trainer takes for counted, because
# `forward` has **kwargs; or it is left to a model inside.
COUNTED, MEAN, MEAN_WITH_KWARGS, UNCLEAR = "c", "m", "k", "?"


@cache
def _tables() -> dict[str, dict[str, str]]:
    tables: dict[str, dict[str, str]] = json.loads(FILE.read_bytes())
    return tables


@cache
def _names_by_value(table: str, version: str) -> dict[str, frozenset[str]]:
    found: dict[str, set[str]] = {}
    for history, names in _tables()[table].items():
        changes = (change.split("=") for change in reversed(history.split()))
        if value := next((value for since, value in changes if release(since) <= release(version)), ""):
            found.setdefault(value, set()).update(names.split())
    return {value: frozenset(names) for value, names in found.items()}


@cache
def losses(version: str, architecture: str, endings: tuple[str, ...] = ()) -> frozenset[str]:
    """The kinds of loss that a model may have: by its class, or else by how the name of its class may end."""
    if release(version) < release("4.46.0"):
        return frozenset({MEAN})
    kinds = {
        kind
        for kind, names in _names_by_value("losses", version).items()
        if (architecture in names if architecture else any(name.endswith(endings) for name in names))
    }
    if architecture or not kinds - {UNCLEAR}:
        return frozenset(kinds - {UNCLEAR} or {COUNTED, MEAN, MEAN_WITH_KWARGS})
    return frozenset(kinds - {UNCLEAR})


def is_upstream(architecture: str) -> bool:
    """Whether some release has a model class of this name that computes a loss."""
    return any(f" {architecture} " in f" {names} " for names in _tables()["losses"].values())


def renames(version: str, names: Collection[str]) -> bool:
    """Whether the release saves one of these classes or model types under other names than it has in memory."""
    return not _names_by_value("renamed", version).get("y", frozenset()).isdisjoint(names)


def with_fields(fields: Collection[str]) -> tuple[str, ...]:
    """The releases whose TrainingArguments have these fields. Those of a subclass, or set later, do not count."""
    own = {release: _names_by_value("fields", release)["y"] for release in RELEASES["transformers"]}
    fitting = {one: len(names) for one, names in own.items() if names.issubset(fields)}
    return tuple(one for one, size in fitting.items() if size == max(fitting.values()))
