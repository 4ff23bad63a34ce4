"""Finds the tests that no environment of the matrix runs, because of their `on(...)` marks. It only reads them."""

from __future__ import annotations

import ast
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import Requirement

from compatfix.core import releases
from compatfix.core.versions import Span

from .stacks import ENVIRONMENTS, Environment

ROOT = Path(__file__).parents[1]
_PYTHONS = {"py39": "3.9", "py314": "3.14"}  # by how an environment's name begins
Needs = list[tuple[str, Span]]


def _marks(node: ast.AST, names: dict[str, ast.expr], seen: frozenset[str] = frozenset()) -> Iterator[Needs]:
    """Each mark in an expression, and in the module's names that it uses. A bound may name what `releases` has."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.Call) and ast.unparse(inner.func).endswith("mark.on"):
            given = [(keyword.arg, eval(ast.unparse(keyword.value), {**vars(releases)})) for keyword in inner.keywords]
            spans = [pair for name, value in given for pair in ([(name, value)] if name else value.items())]
            yield [(name.replace("-", "_"), Span(*bounds)) for name, bounds in spans]
        elif isinstance(inner, ast.Name) and inner.id in names.keys() - seen:
            yield from _marks(names[inner.id], names, seen | {inner.id})


def _tests(file: Path) -> Iterator[tuple[str, Needs]]:
    """Each test with what it needs, and again for each of its cases that has a mark of its own."""
    body = ast.parse(file.read_text(encoding="utf-8")).body
    names = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
    for node in body:
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test_"):
            cases = [one for one in node.decorator_list if "mark.parametrize" in ast.unparse(one)]
            whole = [ast.Name("pytestmark"), *(one for one in node.decorator_list if one not in cases)]
            needs = [need for one in whole for mark in _marks(one, names) for need in mark]
            yield node.name, needs
            yield from ((node.name, needs + mark) for one in cases for mark in _marks(one, names))


def _selects(environment: Environment, file: str, test: str) -> bool:
    words = shlex.split(environment.tests)
    if "-k" in words:
        wanted = words[words.index("-k") + 1]
        if (wanted.removeprefix("not ") in f"{file}::{test}") == wanted.startswith("not "):
            return False
    return any(word in (file, f"{file}::{test}") or file.startswith(f"{word}/") for word in words)


def _has(environment: Environment, package: str, span: Span) -> bool:
    """A package that is not pinned is at its newest release."""
    if package == "python":
        return bool(span.covers(_PYTHONS.get(environment.name.partition("-")[0], "3.11")))
    for requirement in map(Requirement, filter(None, (*environment.deps, environment.alone))):
        if requirement.name.lower().replace("-", "_") == package:
            pins = [one.version for one in requirement.specifier if one.operator == "=="]
            return bool(span.covers(pins[0])) if pins else span.fixed is None
    return False


def orphans(environments: Sequence[Environment] = ENVIRONMENTS, root: Path = ROOT) -> list[str]:
    """The tests and cases that none of the environments runs, each with what it needs."""
    found = []
    for path in sorted(root.glob("tests/stack/**/test_*.py")):
        file = path.relative_to(root).as_posix()
        for test, needs in _tests(path):
            running = (one for one in environments if _selects(one, file, test))
            if not any(all(_has(one, *need) for need in needs) for one in running):
                found.append(f"{file}::{test} ({', '.join(span.describe(name) for name, span in needs)})")
    return list(dict.fromkeys(found))
