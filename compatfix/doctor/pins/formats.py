"""Tells a file's format from its content, or from its name where the content could be several."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from compatfix.doctor.pins import commands, conda, locks, projects, reports, requirements, setuptools
from compatfix.doctor.pins.claims import Claim
from compatfix.source import documents
from compatfix.source.files import BadInput, File

_READ = (
    "-r reads requirements and lock files, pyproject.toml, setup.py, setup.cfg, conda's files, a Dockerfile, "
    "a notebook, a model card, and the output of pip, conda or `transformers env`"
)
_FOREIGN = {
    "cargo.lock": "Rust's lock file",
    "cargo.toml": "Rust's manifest",
    "package.json": "npm's manifest",
    "package-lock.json": "npm's lock file",
    "yarn.lock": "Yarn's lock file",
    "gemfile.lock": "Ruby's lock file",
    "go.mod": "Go's manifest",
    ".csv": "a CSV table",
    ".html": "a web page",
    ".xml": "an XML file",
    ".pdf": "a PDF file",
    ".rtf": "an RTF document",
}
_FROM_PASTING = re.compile(r"\x1b\[[\d;]{0,20}[mK]|```\w*$", re.MULTILINE)  # colours, and Markdown's fences
_TOML_TABLE = r"[ \t]*\[(\[ *packages? *\]|project\b|tool\.|build-system|dependency-groups|packages\]|dependencies\])"


def claims(file: File) -> Iterable[Claim]:
    """What the file says about versions."""
    suffix = os.path.splitext(file.base)[1]
    file = file.within_line_limit()._replace(text=_FROM_PASTING.sub("", file.text))
    if suffix == ".md" and reports.recognises(file):  # it can quote a file of any other format
        return reports.claims(file)
    if kind := _FOREIGN.get(file.base) or _FOREIGN.get(suffix):
        raise _another_kind(file, kind)
    if suffix in (".json", ".ipynb") or "".join(file.text[:200].split()).startswith(('{"', '[{"', "{}")):
        return _of_json(file)
    if suffix == ".cfg" or file.has(r"\[options(\.extras_require)?\]"):
        return setuptools.of_cfg(file)
    if suffix == ".toml" or file.base in ("uv.lock", "poetry.lock") or file.has(_TOML_TABLE + r"|lock-version *="):
        return _of_toml(file)
    if suffix == ".py" or file.has(r"(from|import) (setuptools|distutils)\b"):
        return _of_python(file)
    if suffix in (".yml", ".yaml") or file.has(r"(dependencies|environments|package):[ \t]*($|[#\[])"):
        return _of_yaml(file)
    if "dockerfile" in file.base or "containerfile" in file.base or suffix == ".sh" or file.has(r"FROM \S|#!/"):
        return commands.claims(file)
    if reports.recognises(file):
        return reports.claims(file)
    if commands.recognises(file):
        return commands.claims(file)
    if suffix in (".md", ".rst") or file.has(r"<[!?a-z]"):
        raise _another_kind(file, "a text with neither a list of versions nor a `pip install` line")
    return requirements.claims(file)


def _another_kind(file: File, kind: str) -> BadInput:
    return BadInput(f"{file.name}: this is {kind}. {_READ}")


def _of_json(file: File) -> Iterable[Claim]:
    document = documents.from_json(file)
    keys = documents.table(document)
    if "cells" in keys:
        return commands.of_cells(file, documents.code_cells(file, document))
    if "_meta" in keys:
        return locks.of_pipenv(file, keys)
    rows = documents.items(keys.get("packages", document))  # micromamba wraps its list
    if any("version" in documents.table(row) for row in rows):
        return reports.of_rows(file, rows)
    if "transformers_version" in keys or "peft_type" in keys or "log_history" in keys:
        raise BadInput(f"{file.name}: this is a file of a run. Give its folder instead: compatfix doctor FOLDER")
    raise _another_kind(file, "JSON, but not a notebook, a Pipfile.lock or a list of packages")


def _of_toml(file: File) -> Iterable[Claim]:
    document = documents.from_toml(file)
    if any(isinstance(document.get(key), list) for key in ("package", "packages")):
        return locks.of_toml(file, document)
    if document.keys() & projects.TABLES:
        return projects.claims(file, document)
    raise _another_kind(file, "TOML, but it lists no packages")


def _of_yaml(file: File) -> Iterable[Claim]:
    document = documents.table(documents.from_yaml(file))
    if isinstance(document.get("dependencies"), list):
        return conda.of_environment(file, document)
    if packages := documents.items(document.get("packages") or document.get("package")):
        return conda.of_lock(file, packages)
    raise _another_kind(file, "YAML, but not an environment or a lock file of conda or pixi")


def _of_python(file: File) -> Iterable[Claim]:
    if not file.has(r"[^#\n]{0,80}\bsetup\(") and commands.recognises(file):  # an exported notebook
        return commands.claims(file)
    found = setuptools.of_script(file)
    if found is None:
        raise BadInput(f"{file.name}: this is a Python script, not a setup.py. To check its code, leave out -r")
    return found
