"""The modules that a later release renamed or fused. `python -m tools.renamed_modules` writes the file.

By class or model type, it has the patterns that turn an old name `forward` into the newest, and `backward`; and for
each tensor that is `stacked` from a mixture's experts, the names of its parts.
"""

from __future__ import annotations

import json
import pkgutil
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).with_suffix(".json")


class Rules(NamedTuple):
    """Those of one class or model type."""

    forward: list[list[str]]
    backward: list[list[str]]
    stacked: dict[str, list[str]]


Scopes = Sequence[tuple[str, Rules]]  # each with the start of the names that it is for, outermost first


@cache
def _table() -> dict[str, Rules]:
    entries = json.loads(pkgutil.get_data(__package__, FILE.name) or "")
    return {name: Rules(**rules) for name, rules in entries.items()}


def rules_for(class_name: str, model_type: object) -> Rules | None:
    """A class's own come before those of its model type."""
    return _table().get(class_name) or _table().get(str(model_type))


def _rewritten(name: str, start: str, patterns: list[list[str]]) -> str:
    if not name.startswith(start):
        return name
    rest = name[len(start) :]
    for pattern, replacement in patterns:
        rest = re.sub(pattern, replacement, rest, count=1)
    return start + rest


def newest(name: str, scopes: Scopes) -> str:
    """The same for a name in any release's spelling. An outer rule may move an inner scope, either way."""
    for start, rules in (*reversed(scopes), *scopes[1:]):
        name = _rewritten(name, start, rules.forward)
    return name


def oldest(name: str, scopes: Scopes) -> str:
    """The name that a model's own had before any renaming."""
    for start, rules in reversed(scopes):
        name = _rewritten(_rewritten(name, start, rules.forward), start, rules.backward)
    return name
