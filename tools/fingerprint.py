"""A hash of the code that one probe's result depends on, so that the sweep repeats only what may have changed."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from compatfix.core import catalogue
from compatfix.doctor.verification import PATCHED, Task

ROOT = Path(__file__).parents[1]
# These list every fix or release, so following them would tie each result to all the code.
_LISTS = ("compatfix.core.catalogue", "compatfix.core.releases")
# What a record says in words changes no result.
_WORDS = ("severity", "summary", "symptom", "errors", "remedy", "upstream", "advice", "stand_in", "only_if", "bites_if")


def _file(root: Path, module: str) -> Path | None:
    place = root.joinpath(*module.split("."))
    return next((path for path in (place / "__init__.py", place.with_suffix(".py")) if path.is_file()), None)


@cache
def _read(root: Path, module: str) -> tuple[str, frozenset[str]]:
    """A module's code without its comments and words, and the modules of compatfix that it imports anywhere."""
    path = _file(root, module)
    assert path is not None, module
    tree, names = ast.parse(path.read_text(encoding="utf-8")), []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Fix":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _WORDS]
        elif isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                names.append(inner if _file(root, inner) else node.module)
    ours = (name for name in names if name.startswith("compatfix.") and name not in _LISTS and _file(root, name))
    return ast.dump(tree), frozenset(ours)


def of_modules(modules: Iterable[str], root: Path = ROOT) -> str:
    """The hash of these modules and of all that they import from compatfix."""
    found, waiting = set(), set(modules)
    while waiting:
        found.add(module := waiting.pop())
        waiting |= _read(root, module)[1] - found
    return hashlib.sha256("".join(name + _read(root, name)[0] for name in sorted(found)).encode()).hexdigest()[:16]


def of_task(task: Task, root: Path = ROOT) -> str:
    """For a probe; and when patched, also for its fix, those that the fix requires, and their installation."""
    fixes = catalogue.with_requirements([task.fix_id]) if task.mode == PATCHED else set()
    modules = [catalogue.MODULES[fix_id] for fix_id in fixes]
    return of_modules([task.probe, *modules, *(["compatfix.runtime.activation"] if fixes else [])], root)
