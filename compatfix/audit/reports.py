"""Text that a tool printed and a person pasted: `transformers env`, `accelerate env`, `trl env` or `pip list`."""

from __future__ import annotations

import re

from .claims import Claim, checked, package_named
from .files import File

_ENV = re.compile(
    r"[\s>*+•-]*[`*]*(transformers|accelerate|pytorch|trl|peft)[`*]* version( ?\([^)]*\))?[*]*:[*\s]*(.*)",
    re.IGNORECASE,
)
_LIST_HEADER = re.compile(r"\s*Package\s+Version\b")
_LIST_ROW = re.compile(r"\s*([\w.-]+)\s+(\S+)")
_ABSENT = ("not installed", "not found", "n/a")


def recognises(file: File) -> bool:
    """Whether this is such a text."""
    return any(_ENV.match(line[:300]) or _LIST_HEADER.match(line) for line in file.lines)


def claims(file: File) -> list[Claim]:
    """The versions in it. Lines of any other kind are the report's prose."""
    found, in_list = [], False
    for number, line in enumerate(file.lines, 1):
        in_list = in_list or bool(_LIST_HEADER.match(line))
        if entry := _ENV.match(line[:300]):
            name, value = entry[1].lower().replace("pytorch", "torch"), entry[3].strip()
        elif in_list and (entry := _LIST_ROW.match(line)):
            name, value = entry[1], entry[2]
        else:
            continue
        package, where = package_named(name), file.at(number)
        if package and value.lower().startswith(_ABSENT):
            found.append(Claim(package, where, absent=True))
        elif package and value:
            found.append(Claim(package, where, version=checked(value.split()[0].strip("`*"), where)))
    return found
