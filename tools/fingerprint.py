"""A hash of the code that one probe's result depends on, so that the sweep repeats only what may have changed."""

from __future__ import annotations

import ast
import hashlib
import re
from collections.abc import Iterable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from compatfix.core import catalogue
from compatfix.doctor.verification import PATCHED, Task

ROOT = Path(__file__).parents[1]
# These list every fix or release, so following them would tie each result to all the code.
_LISTS = ("compatfix.core.catalogue", "compatfix.core.releases")
# What a record says in words changes no result.
_WORDS = ("severity", "summary", "symptom", "errors", "remedy", "upstream", "advice", "stand_in", "only_if", "bites_if")
_SERVER = "compatfix.probes.server"  # it runs every probe
_DOTTED = re.compile(r"compatfix\.(?!json$)[\w.]+(:[\w.]*)?")


class _Module(NamedTuple):
    """Its code without comments and words, and the modules of compatfix that it imports at once, and anywhere."""

    code: str
    on_import: frozenset[str]
    anywhere: frozenset[str]


def _file(root: Path, module: str) -> Path | None:
    place = root.joinpath(*module.split("."))
    return next((path for path in (place / "__init__.py", place.with_suffix(".py")) if path.is_file()), None)


def _below(root: Path, package: str) -> list[str]:
    files = root.joinpath(*package.split(".")).rglob("*.py")
    return [".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__") for file in files]


def _named(root: Path, node: ast.AST, package: str) -> list[str]:
    """The modules that a statement imports, or that a string may name. Half a name stands for all that complete it."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        holder = resolve_name("." * node.level + (node.module or ""), package)
        return [name if _file(root, name := f"{holder}.{alias.name}") else holder for alias in node.names]
    if isinstance(node, ast.Name) and node.id in ("__name__", "__package__"):
        return _below(root, package)
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and _DOTTED.fullmatch(node.value):
        name = node.value.partition(":")[0]
        return _below(root, name[:-1]) if name.endswith(".") else [name, name.rpartition(".")[0]]
    return []


@cache
def _read(root: Path, module: str) -> _Module:
    path = _file(root, module)
    assert path is not None, module
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Fix":
            node.keywords = [keyword for keyword in node.keywords if keyword.arg not in _WORDS]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]

    def ours(nodes: Iterable[ast.AST]) -> frozenset[str]:
        names = {name for node in nodes for name in _named(root, node, package)} - {*_LISTS}
        return frozenset(name for name in names if name.partition(".")[0] == "compatfix" and _file(root, name))

    return _Module(ast.dump(tree), ours(tree.body), ours(ast.walk(tree)))


def _packages_around(module: str) -> list[str]:
    return [module.rsplit(".", depth)[0] for depth in range(1, module.count(".") + 1)]


def of_modules(modules: Iterable[str], root: Path = ROOT) -> str:
    """The hash of these modules, of all that they may import from compatfix, and of the packages that hold those."""
    followed, waiting = set(), set(modules)
    loaded = {_SERVER}
    while waiting:
        followed.add(module := waiting.pop())
        loaded.update(packages := _packages_around(module))
        waiting |= _read(root, module).anywhere.union(*(_read(root, one).on_import for one in packages)) - followed
    code = "".join(name + _read(root, name).code for name in sorted(followed | loaded))
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def of_task(task: Task, root: Path = ROOT) -> str:
    """For a probe; and when patched, also for its fix, those that the fix requires, and their installation."""
    fixes = catalogue.with_requirements([task.fix_id]) if task.mode == PATCHED else set()
    modules = [catalogue.MODULES[fix_id] for fix_id in fixes]
    return of_modules([task.probe, *modules, *(["compatfix.core.activation"] if fixes else [])], root)
