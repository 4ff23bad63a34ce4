"""Which fixes are asked for: by arguments, then by variables, then by `[tool.compatfix]` in pyproject.toml."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from compatfix.core import catalogue
from compatfix.errors import CompatfixError

INHERIT = "COMPATFIX_INHERIT"  # a process's choice, for the Python processes that it starts. compatfix.pth looks for it
IN_PROJECT = "in pyproject.toml"
_KEYS = {"only": list, "exclude": list, "strict": bool}


class Choice(NamedTuple):
    """`only` is None for all fixes. `excluded` has the reason for each fix and training check."""

    only: list[str] | None
    excluded: dict[str, str]
    strict: bool


def _nearest() -> Path | None:
    """Up from the working directory, or else from the script."""
    script = getattr(sys, "argv", [""])[0]
    for start in (os.curdir, *[os.path.dirname(script)] * script.endswith(".py")):
        folder = Path(os.path.realpath(start))
        for file in (parent / "pyproject.toml" for parent in (folder, *folder.parents)):
            if os.path.isfile(file):
                return file
    return None


def of_project() -> dict[str, Any]:
    """The table, checked. A file that does not mention compatfix is not parsed."""
    file = _nearest()
    if file is None or not os.access(file, os.R_OK) or b"tool.compatfix" not in (content := file.read_bytes()):
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        table = dict(tomllib.loads(content.decode("utf-8-sig")).get("tool", {}).get("compatfix", {}))
        for key, value in table.items():
            if key not in _KEYS:
                raise ValueError(f"[tool.compatfix] has no key {key!r}; it takes {', '.join(_KEYS)}")
            if isinstance(value, bool) != (key == "strict") or not isinstance(value, (bool, list, str)):
                raise ValueError(f"{key} takes {'true or false' if key == 'strict' else 'a list of fix ids'}")
            table[key] = value if isinstance(value, bool) else catalogue.ids(value, invariants=key == "exclude")
    except (ValueError, TypeError) as error:
        raise CompatfixError(f"{file}: {error}") from error
    return table


def choose(
    only: Iterable[str] | None = None,
    exclude: Iterable[str] | None = None,
    strict: bool | None = None,
    reads_file: bool = True,
) -> Choice:
    """Each setting that is given replaces the file's. A fix that `only` names is not excluded by the file."""
    if os.environ.get("COMPATFIX_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return Choice(None, dict.fromkeys(catalogue.INDEX, "by COMPATFIX_DISABLE"), False)
    project, variable = of_project() if reads_file else {}, os.environ.get("COMPATFIX_EXCLUDE")
    named = None if only is None else catalogue.ids(only)
    filed = set(project.get("exclude", ())) if exclude is None and not variable else set()
    excluded = dict.fromkeys(sorted(filed - catalogue.with_requirements(named or ())), IN_PROJECT)
    for given, reason in ((exclude, "by exclude="), (variable, "by COMPATFIX_EXCLUDE")):
        excluded |= dict.fromkeys(catalogue.ids(given or (), invariants=True), reason)
    is_strict = project.get("strict", False) if strict is None else strict
    return Choice(project.get("only") if named is None else named, excluded, is_strict)


def pass_on(choice: Choice | None) -> None:
    """Have the Python processes that this one starts make the same choice; with None, none."""
    if choice is None:
        os.environ.pop(INHERIT, None)
    else:
        os.environ[INHERIT] = json.dumps(choice)


def inherited() -> Choice:
    """The parent's choice, or else the project's. The variables hold in each process."""
    if INHERIT not in os.environ:
        return choose()
    only, excluded, strict = json.loads(os.environ[INHERIT])
    own = choose(only, excluded, strict, reads_file=False)
    return own._replace(excluded={**own.excluded, **excluded})
