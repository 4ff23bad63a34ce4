"""JSON, TOML, YAML and Python, each through its parser, with errors that name the file and line."""

from __future__ import annotations

import ast
import json
import re
import sys
import warnings
from typing import Any

from compatfix.source.files import BadInput, File

_MAX_DEPTH = 50


def table(value: object, *keys: str) -> dict[str, Any]:
    """The mapping under these keys; empty if the document has something else there."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def items(value: object) -> list[Any]:
    """A list as it is; empty for anything else."""
    return value if isinstance(value, list) else []


def strings(value: object) -> list[str]:
    """A string, or the strings of a list."""
    return [value] if isinstance(value, str) else [one for one in items(value) if isinstance(one, str)]


def from_json(file: File) -> Any:
    """The document."""
    try:
        return json.loads(file.text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{file.at(getattr(error, 'lineno', 1))}: not valid JSON") from error


def from_toml(file: File) -> dict[str, Any]:
    """The document."""
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        return tomllib.loads(file.text)
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        raise BadInput(f"{file.at(int(line[1]) if line else len(file.lines))}: not valid TOML") from error


def from_yaml(file: File) -> Any:
    """The document, with every scalar as a string: 2.10 is a version, not 2.1."""
    import yaml

    loader, depth = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader, 0
    try:
        for event in yaml.parse(file.text, loader):  # libyaml's loader would overflow the stack
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > _MAX_DEPTH:
                raise BadInput(f"{file.name}: nested more than {_MAX_DEPTH} deep")
        return yaml.load(file.text, loader)
    except yaml.YAMLError as error:
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise BadInput(f"{file.at(line)}: not valid YAML") from error


def from_python(file: File) -> ast.Module:
    """The syntax tree. Nothing is run."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # an invalid escape is not ours to tell of
            return ast.parse(file.text)
    except SyntaxError as error:
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise BadInput(f"{file.at(error.lineno or 1)}: not valid Python {python}: {error.msg}") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"{file.name}: nested too deeply for Python's parser") from error


def code_cells(file: File, notebook: object) -> list[tuple[int, str]]:
    """The number and text of each code cell. All cells count, from 1."""
    cells = table(notebook).get("cells")
    if not isinstance(cells, list):
        raise BadInput(f"{file.name}: not a notebook of format 4, since it has no cells")
    code = ((number, cell) for number, cell in enumerate(cells, 1) if table(cell).get("cell_type") == "code")
    return [(number, "".join(strings(cell.get("source"))).replace("\r\n", "\n")) for number, cell in code]
