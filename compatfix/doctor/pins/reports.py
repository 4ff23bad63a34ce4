"""Text that a tool printed and a person pasted, with any prose around it.

That is `transformers env` and its like, torch's `collect_env`, a model card, `pip list`, `pip show` and `conda list`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from compatfix.core.versions import PACKAGES, parse
from compatfix.doctor.pins import conda, requirements
from compatfix.doctor.pins.claims import Claim, as_alternatives, checked, package_named
from compatfix.source.documents import items, table
from compatfix.source.files import BadInput, File

_NAME = r"(?P<name>transformers|accelerate|(?:py)?torch(?:[_-](?:xla|cpu|gpu))?|trl|peft)"
_START = r"[ \t>*+•|`-]{0,40}(?:\[(?:pip3?|conda)\] +)?"
_MENTION = re.compile(_NAME, re.IGNORECASE)
_LABELLED = re.compile(_START + _NAME + r"[`*]* version( ?\([^)]*\))?[*]*:[*\s]*(?P<value>.*)", re.IGNORECASE)
_VALUE = r"[`*'\" ]*(?:\[[^]]*\])?(?:[ _.]*version_*)?(?: is)?[\s`*:=|'\"]+v?(?P<value>\d+\.[\w.+!-]*\w)"
_ROW = re.compile(_START + _NAME + _VALUE, re.IGNORECASE)
_PROSE = re.compile(r"(?<![\w/.-])" + _NAME + _VALUE, re.IGNORECASE)
_SHOWN = re.compile(rf"^{_START}Name: +{_NAME} *\n{_START}Version: +(?P<value>\S+)", re.IGNORECASE | re.MULTILINE)
_SIGNS = (
    rf"(?i:{_START}\w+[`*]* version( ?\([^)\n]{{0,40}}\))?[*]*:|(##+ *)?Framework versions)",
    rf"{_START}(Package +Version\b|Name: +\S+ *\n{_START}Version:)|\[(pip3?|conda)\] |@EXPLICIT",
    r"# (packages in environment|Name +Version)|[\w.-]+=\d[\w.]*=\w",
    rf"(?i:{_START}{_NAME}:? +v?\d+\.\d)",  # a list that was filtered, or typed
)
_ABSENT = ("not installed", "not found", "n/a", "none")
# Which line is believed, best first: a version that imported code gave, a list's, "not installed", a sentence's.
_IMPORTED, _LISTED, _BY_CONDA, _DENIED, _MENTIONED = range(5)


def recognises(file: File) -> bool:
    """Whether this is such a text."""
    return any(map(file.has, _SIGNS))


def claims(file: File) -> list[Claim]:
    """The versions in it."""
    ranked = [*_of_lines(file), *((_LISTED, one) for one in requirements.editables(file).values())]
    for shown in _SHOWN.finditer(file.text):
        if package := package_named(shown["name"], conda=True):
            ranked.append((_LISTED, Claim(package, file.name, version=shown["value"])))
    found = []
    for package in PACKAGES:
        own = [(rank, one) for rank, one in ranked if one.package == package]
        readable = [(rank, one) for rank, one in own if not one.version or parse(one.version)]
        if own and not readable:
            checked(own[0][1].version, own[0][1].where)
        best = min((rank for rank, _ in readable), default=0)
        found += [one for rank, one in readable if rank == best]
    return as_alternatives(found)


def _of_lines(file: File) -> Iterator[tuple[int, Claim]]:
    for number, whole in enumerate(file.lines, 1):
        line, where = whole[:500].strip(), file.at(number)
        if line.startswith("#") or not _MENTION.search(line):
            continue
        entry = _LABELLED.match(line) or _ROW.match(line)
        if entry and (package := package_named(entry["name"], conda=True)):
            value = entry["value"].strip()
            rank = _IMPORTED if entry.re is _LABELLED else _BY_CONDA if "[conda]" in line else _LISTED
            if value.lower().startswith(_ABSENT):
                yield _DENIED, Claim(package, where, absent=True)
            elif value:
                yield rank, Claim(package, where, version=value.split()[0].strip("`*,;."))
        elif claim := _of_pasted_line(line, where):
            yield _LISTED if claim.version else _DENIED, claim
        else:
            for entry in _PROSE.finditer(line):
                if parse(entry["value"]) and (package := package_named(entry["name"], conda=True)):
                    yield _MENTIONED, Claim(package, where, version=entry["value"])


def _of_pasted_line(line: str, where: str) -> Claim | None:
    """A line of `pip freeze` or `conda list --explicit` that has an address, or a range."""
    line = re.sub(r"^\[pip3?\] +", "", line)
    if line.partition("#")[0].endswith((".conda", ".tar.bz2")):
        return conda.of_spec(line, where)
    with suppress(BadInput):
        if re.match(r"-e |git\+|[\w.-]+ *[@<>~]", line):
            return requirements.of_requirement(line.removeprefix("-e "), where)
    return None


def of_rows(file: File, rows: Any) -> list[Claim]:
    """`pip list --format json` and `conda list --json`."""
    named = ((package_named(row.get("name"), conda=True), row.get("version")) for row in map(table, items(rows)))
    found = (Claim(name, file.name, version=checked(str(version), file.name)) for name, version in named if name)
    return as_alternatives(found)
