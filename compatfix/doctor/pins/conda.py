"""conda's notation: environment.yml, and the lock files of pixi and conda-lock. There torch is `pytorch`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from compatfix.doctor.pins import requirements
from compatfix.doctor.pins.claims import CHECKOUT, Claim, as_alternatives, checked, of_specifier, package_named
from compatfix.source.documents import items, strings, table
from compatfix.source.files import File

_SPEC = re.compile(r"(?:\S*::)?([\w.-]+)\s*(.*)")
_WITH_BUILD = re.compile(r"(?:==?)?\s*(\d[\w.*+!]*)([=\s]\S+)?")
_ARCHIVE = re.compile(r"/([^/]+)-([^/-]+)-[^/-]+\.(?:conda|tar\.bz2)\b")


def of_spec(spec: str, where: str) -> Claim | None:
    """For `pytorch::pytorch=2.5.0=py3.11_0`, `transformers>=4.40` or the address of an archive."""
    if archive := _ARCHIVE.search(spec[-300:]):
        spec = f"{archive[1]}=={archive[2]}"
    parts = _SPEC.fullmatch(spec.strip())
    if not parts or not (package := package_named(parts[1], conda=True)):
        return None
    wanted = parts[2]
    if wanted in ("", "*", "=*") or "|" in wanted or "[" in wanted:
        return Claim(package, where)
    if not (simple := _WITH_BUILD.fullmatch(wanted)):
        return of_specifier(package, where, wanted)
    version = simple[1].rstrip(".*")
    # One equals sign asks for any version that starts so.
    exact = version.count(".") >= 2 or ("*" not in simple[1] and (wanted.startswith("==") or simple[2]))
    return of_specifier(package, where, f"=={version}" if exact else f"=={version}.*")


def of_environment(file: File, environment: dict[str, Any]) -> Iterator[Claim]:
    """pip runs after conda, so a version that pip is given replaces conda's."""
    entries = items(environment.get("dependencies"))
    lists = {id(one): one for one in (table(entry).get("pip") for entry in entries)}  # YAML can repeat one by alias
    by_pip = list(requirements.of_strings(file, (line for one in lists.values() for line in strings(one))))
    replaced = {one.package for one in by_pip if one.version or one.hidden or one.specifier}
    for spec in dict.fromkeys(strings(entries)):
        if of_spec(spec, file.name) and (claim := of_spec(spec, file.place_of(spec))):
            yield from [] if claim.package in replaced else [claim]
    yield from by_pip


def of_lock(file: File, packages: list[Any]) -> list[Claim]:
    """An entry has a name and a version, or only the address of its archive."""
    found = []
    for entry in map(table, packages):
        if package := package_named(entry.get("name"), conda=True):
            version = "".join(strings(entry.get("version")))
            checkout = "".join(strings(entry.get("pypi") or entry.get("url"))).startswith(("git+", ".", "/"))
            if checkout or not version:
                found.append(Claim(package, file.name, hidden=CHECKOUT))
            else:
                found.append(Claim(package, file.name, version=checked(version, file.place_of(version))))
        elif claim := of_spec("".join(strings(entry.get("conda"))), file.name):
            found.append(claim)
    return as_alternatives(found)
