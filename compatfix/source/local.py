"""The other files that some code brings with it: the modules that it imports, and those that `auto_map` names."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from compatfix.source import documents, files
from compatfix.source.files import BadInput
from compatfix.source.names import UPSTREAM, dotted

_WITH_AUTO_MAP = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
_LEVELS = 4  # how far above a script its project's root is looked for


def _files_of(root: Path, module: str) -> Iterator[str]:
    """What Python runs to import a dotted path, which may end with a name that is not a module."""
    for part in filter(None, module.split(".")):
        root = root / part
        yield from (os.path.normpath(one) for one in (root / "__init__.py", f"{root}.py") if os.path.isfile(one))


def imported(path: str, tree: ast.Module) -> Iterator[str]:
    """The files beside or above `path` that its imports name."""
    folder = Path(os.path.dirname(path))
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            level, prefix = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for module in (f"{prefix}.{alias.name}".lstrip(".") for alias in node.names):
                if level:
                    yield from _files_of(folder.joinpath(*[".."] * (level - 1)), module)
                elif module.partition(".")[0] not in UPSTREAM:
                    yield from next(
                        filter(None, (list(_files_of(root, module)) for root in _roots(folder, module))), ()
                    )


def _roots(folder: Path, module: str) -> Iterator[Path]:
    """A script's own folder. One above it counts for the package that the script lies in, or as a project's root."""
    yield folder
    for level in range(1, _LEVELS + 1):
        root = folder.joinpath(*[".."] * level)
        is_within = (
            os.path.basename(os.path.abspath(folder.joinpath(*[".."] * (level - 1)))) == module.partition(".")[0]
        )
        if is_within or any(os.path.exists(root / name) for name in ("pyproject.toml", "setup.py", ".git")):
            yield from (root, root / "src")


def loaded(path: str, tree: ast.Module, unread: list[str]) -> Iterator[str]:
    """The code of the models that `path` loads with `trust_remote_code`, where it names a folder that is there."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        trust = next(
            (keyword.value for keyword in call.keywords if keyword.arg == "trust_remote_code"), ast.Constant(False)
        )
        if getattr(trust, "value", True) and dotted(call.func).endswith(("from_pretrained", "pipeline")):
            name = getattr(next(iter(call.args), None), "value", None)
            places = (name, os.path.join(os.path.dirname(path), name)) if isinstance(name, str) else ()
            if folder := next(filter(os.path.isdir, places), None):
                yield from mapped(folder, unread)
            else:
                unread.append(
                    f"{path}:{call.lineno}: this call loads remote code. Run doctor on that model's folder too"
                )


def auto_maps(folder: str) -> Iterator[tuple[str, str]]:
    """Each file of a model's settings, with each module that its `auto_map` names. A damaged file names none."""
    for path in filter(os.path.isfile, (os.path.join(folder, name) for name in _WITH_AUTO_MAP)):
        with suppress(BadInput):
            classes = _strings(documents.from_json(files.read(path)))
            yield from ((path, module) for module in dict.fromkeys(cls.rpartition(".")[0] for cls in classes))


def mapped(folder: str, unread: list[str]) -> Iterator[str]:
    """The files of those modules."""
    for path, module in auto_maps(folder):
        repository, _, name = module.rpartition("--")
        source = os.path.normpath(os.path.join(folder, f"{os.path.basename(name)}.py"))
        if not repository and os.path.isfile(source):
            yield source
        else:
            where = f"in the repository {repository}" if repository else "missing"
            unread.append(f"{path}: auto_map names {name}.py, which is {where}")


def _strings(settings: object) -> Iterator[str]:
    """A tokenizer's entry is a list of its slow and its fast class, and in old files that list is the whole map."""
    table = settings.get("auto_map") if isinstance(settings, dict) else None
    for entry in table.values() if isinstance(table, dict) else [table]:
        yield from (one for one in (entry if isinstance(entry, list) else [entry]) if isinstance(one, str))
