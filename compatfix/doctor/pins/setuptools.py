"""setup.cfg, and the literal lists of a setup.py, which is parsed and never run."""

from __future__ import annotations

import ast
import configparser
from collections.abc import Iterator

from compatfix.doctor.pins import requirements
from compatfix.doctor.pins.claims import Claim, unread
from compatfix.source import documents
from compatfix.source.files import BadInput, File, read

_KEYWORDS = {"install_requires": False, "extras_require": True, "tests_require": True}  # whether each is optional


def of_cfg(file: File) -> Iterator[Claim]:
    """The requirements and the extras."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(file.text)
    except configparser.Error as error:
        raise BadInput(f"{file.at(getattr(error, 'lineno', 1))}: not a valid setup.cfg") from error
    extras = parser["options.extras_require"].values() if parser.has_section("options.extras_require") else ()
    required = [parser.get("options", key, fallback="") for key in ("install_requires", "install-requires")]
    for value, optional in (*((one, False) for one in required), *((extra, True) for extra in extras)):
        if value.strip().startswith("file:"):
            for path in value.strip().removeprefix("file:").split(","):
                listed = read(file.beside(path.strip()), file.place_of(path.strip()))
                yield from (claim._replace(optional=optional) for claim in requirements.claims(listed))
        else:
            yield from requirements.of_strings(file, value.split("\n" if "\n" in value else ";"), optional)


def of_script(file: File) -> list[Claim] | None:
    """What `setup()` is given, directly or through variables. None if the script has no such call."""
    nodes = list(ast.walk(documents.from_python(file)))
    if not any(isinstance(one, ast.Call) and _name(one.func) == "setup" for one in nodes):
        return None
    values: dict[str, list[ast.expr]] = {}
    for name, value in (pair for node in nodes for pair in _bindings(node)):
        values.setdefault(name, []).append(value)
    found = []
    for keyword, optional in _KEYWORDS.items():
        lines, waiting, seen = [], list(values.get(keyword, ())), {keyword}
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.Constant):
                lines += node.value.splitlines() if isinstance(node.value, str) else []
            elif isinstance(node, ast.Name) and node.id in values:
                waiting += [] if node.id in seen else values[node.id]
                seen.add(node.id)
            elif (parts := _parts(node)) is not None:
                waiting += parts
            elif not optional:
                found += unread(file.at(node.lineno), "code that setup.py would have to run")
        found += requirements.of_strings(file, reversed(lines), optional)
    return found


def _name(node: ast.expr) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    """What may become part of a variable, or of a keyword of `setup()`."""
    if isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)) and node.value:
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            yield _name(target.value if isinstance(target, ast.Subscript) else target), node.value
    elif isinstance(node, ast.keyword) and node.arg in _KEYWORDS:
        yield node.arg, node.value
    elif isinstance(node, ast.Dict):
        keys = (key.value if isinstance(key, ast.Constant) else None for key in node.keys)
        yield from ((str(key), value) for key, value in zip(keys, node.values) if key in _KEYWORDS)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in ("append", "extend"):
        yield from ((_name(node.func.value), value) for value in node.args)


def _parts(node: ast.expr) -> list[ast.expr] | None:
    if isinstance(node, (ast.List, ast.Tuple, ast.Set)):
        return node.elts
    if isinstance(node, ast.Dict):
        return node.values
    if isinstance(node, ast.BinOp) and all(not isinstance(one, ast.Constant) for one in (node.left, node.right)):
        return [node.left, node.right]
    if isinstance(node, ast.Call) and _name(node.func) in ("dict", "list"):
        return [*node.args, *(keyword.value for keyword in node.keywords)]
    return [node.value] if isinstance(node, ast.Starred) else None
