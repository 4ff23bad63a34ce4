"""Whether the installed release has what some code imports. Its source is parsed, and nothing of it is imported."""

from __future__ import annotations

import ast
import importlib.util
from functools import cache
from pathlib import Path

from compatfix.core import versions
from compatfix.core.versions import Stack


@cache
def _folder(package: str, version: object) -> Path | None:
    spec = importlib.util.find_spec(package) if versions.from_metadata(package) == version else None
    return Path(spec.origin).parent if spec and spec.origin else None


def can_tell(package: str, stack: Stack) -> bool:
    """Whether the stack's release of a package is the one that is installed."""
    return isinstance(stack.get(package), str) and _folder(package, stack[package]) is not None


@cache
def _mentioned(path: Path) -> tuple[frozenset[str], bool]:
    """Every name and string in a module, and whether it can have names that it does not mention."""
    try:
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return frozenset(), True
    fields = (getattr(node, field, None) for node in nodes for field in ("id", "name", "asname", "value"))
    words = frozenset(word.partition(".")[0] for word in fields if isinstance(word, str))
    is_lazy = any(
        isinstance(node, ast.FunctionDef) and node.name == "__getattr__" and not node.col_offset for node in nodes
    )
    return words, is_lazy or bool(words & {"*", "globals", "define_import_structure"})


def lacks(path: str, stack: Stack) -> bool:
    """True only if the installed release certainly has no module or name at this dotted path."""
    package, *parts = path.split(".")
    if not can_tell(package, stack) or (folder := _folder(package, stack[package])) is None:
        return False
    for index, part in enumerate(parts):
        is_last = index == len(parts) - 1
        if (folder / part).is_dir():
            folder /= part
        elif (folder / f"{part}.py").is_file():
            words, is_open = _mentioned(folder / f"{part}.py")
            return not is_last and not is_open and parts[index + 1] not in words
        else:  # upstream serves some former modules as aliases, which its `__init__` lists or which end so
            words, is_open = _mentioned(folder / "__init__.py")
            return part not in words and not part.endswith("_fast") and not (is_open and is_last)
    return False
