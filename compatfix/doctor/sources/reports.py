"""Text that a tool printed and a person pasted: `transformers env`, `accelerate env`, `trl env` or `pip list`."""

from __future__ import annotations

import re

from compatfix.core.versions import parse
from compatfix.doctor.sources.claims import Claim, checked, package_named
from compatfix.doctor.sources.files import File

_ENV = re.compile(
    r"[\s>*+•-]*[`*]*(?P<name>transformers|accelerate|pytorch|trl|peft)[`*]* version"
    r"( ?\([^)]*\))?[*]*:[*\s]*(?P<value>.*)",
    re.IGNORECASE,
)
_PIN = re.compile(r"[\s>*`-]*(?P<name>[\w.-]+)(\[[^]]*\])?\s*==\s*(?P<value>\S+)")
_LIST_HEADER = re.compile(r"\s*Package\s+Version\b")
_LIST_ROW = re.compile(r"\s*(?P<name>[\w.-]+)\s+(?P<value>\d\S*)")
_ABSENT = ("not installed", "not found", "n/a")


def recognises(file: File) -> bool:
    """Whether this is such a text."""
    return any(_ENV.match(line[:300]) or _LIST_HEADER.match(line) for line in file.lines)


def claims(file: File) -> list[Claim]:
    """The versions in it, pins among them. Lines of any other kind are the report's prose."""
    found, unread, in_list = [], [], False
    for number, line in enumerate(file.lines, 1):
        in_list = in_list or bool(_LIST_HEADER.match(line))
        labelled = _ENV.match(line[:300])
        entry = labelled or _PIN.match(line[:300]) or (_LIST_ROW.match(line[:300]) if in_list else None)
        package = entry and package_named(entry["name"].lower().replace("pytorch", "torch"))
        if not entry or not package:
            continue
        where, value = file.at(number), entry["value"].strip()
        version = (value.split() or [""])[0].strip("`*,;.")
        if value.lower().startswith(_ABSENT):
            found.append(Claim(package, where, absent=True))
        elif parse(version):
            found.append(Claim(package, where, version=version))
        elif labelled and value:
            unread.append(Claim(package, where, version=version))
    for one in unread:
        if all(other.package != one.package for other in found):
            checked(one.version, one.where)
    return found
