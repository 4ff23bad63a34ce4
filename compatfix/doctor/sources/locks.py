"""uv.lock, poetry.lock and pylock.toml.

All three are a list of package tables with a `name` and a `version`. They are scanned line by line, which gives
line numbers and needs no TOML parser on Python 3.9 and 3.10; where there is one, it checks the file first.
"""

from __future__ import annotations

import importlib.util
import os
import re
from collections import Counter

from compatfix.doctor.sources.claims import Claim, checked, package_named
from compatfix.doctor.sources.files import BadInput, File

_PACKAGE = re.compile(r"\s*\[\[\s*packages?\s*\]\]")
_TABLE = re.compile(r"\s*\[+\s*([\w.\"-]+)\s*\]+\s*(#.*)?$")
_STRING = re.compile(r"""\s*(name|version)\s*=\s*["']([^"']*)["']""")
_POETRY_CHECKOUT = re.compile(r"""\s*type\s*=\s*["'](git|directory)["']""")
_NOT_AN_INDEX = re.compile(r"\s*(source\s*=\s*\{\s*(git|editable|directory|virtual)\b|(vcs|directory)\s*=)")


def recognises(file: File) -> bool:
    """Whether this is one of those files."""
    name = os.path.basename(file.name).lower()
    by_name = name in ("uv.lock", "poetry.lock") or (name.startswith("pylock.") and name.endswith(".toml"))
    return by_name or any(map(_PACKAGE.match, file.lines))


def claims(file: File) -> list[Claim]:
    """The locked versions."""
    _check_syntax(file)
    tables = _package_tables(file)
    if not tables:
        raise BadInput(f"{file.at(1)}: the lock file lists no packages")
    found = []
    for table in tables:
        if "name" not in table:
            raise BadInput(f"{table['where']}: a package without a name")
        if package := package_named(table["name"]):
            if "checkout" in table or "version" not in table:
                found.append(Claim(package, table["where"], source="a URL or folder"))
            else:
                found.append(Claim(package, table["where"], version=checked(table["version"], table["version at"])))
    # A lock for several platforms can hold several versions of one package.
    versions = Counter(package for package, _ in {(one.package, one.version.partition("+")[0]) for one in found})
    once = {(one.package, one.version.partition("+")[0]): one for one in found}
    return [one._replace(conditional=versions[one.package] > 1) for one in once.values()]


def _package_tables(file: File) -> list[dict[str, str]]:
    tables: list[dict[str, str]] = []
    section = ""
    for number, line in enumerate(file.lines, 1):
        if header := _TABLE.match(line):
            section = header[1]
            if _PACKAGE.match(line):
                tables.append({"where": file.at(number)})
            elif tables and section in ("packages.vcs", "packages.directory"):
                tables[-1]["checkout"] = "yes"
        elif tables and section in ("package", "packages"):
            if entry := _STRING.match(line):
                tables[-1].update({entry[1]: entry[2], f"{entry[1]} at": file.at(number)})
            elif _NOT_AN_INDEX.match(line):
                tables[-1]["checkout"] = "yes"
        elif tables and section == "package.source" and _POETRY_CHECKOUT.match(line):
            tables[-1]["checkout"] = "yes"
    return tables


def _check_syntax(file: File) -> None:
    if importlib.util.find_spec("tomllib"):
        tomllib = importlib.import_module("tomllib")
        try:
            tomllib.loads("\n".join(file.lines))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            line = re.search(r"at line (\d+)", str(error))
            raise BadInput(f"{file.at(int(line[1]) if line else len(file.lines))}: not valid TOML") from error
