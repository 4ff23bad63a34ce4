"""The lock files of uv, Poetry, PDM and Pipenv, and pylock.toml."""

from __future__ import annotations

from typing import Any

from compatfix.doctor.pins.claims import CHECKOUT, Claim, as_alternatives, checked, of_specifier, package_named
from compatfix.source.documents import items, table
from compatfix.source.files import BadInput, File

_CHECKOUTS = {"git", "editable", "directory", "virtual", "vcs"}


def of_toml(file: File, lock: dict[str, Any]) -> list[Claim]:
    """All of these are a list of tables with a `name` and a `version`."""
    found = []
    for entry in map(table, items(lock.get("package")) or items(lock.get("packages"))):
        if "name" not in entry:
            raise BadInput(f"{file.name}: a package without a name")
        if isinstance(entry.get("source"), str):
            raise BadInput(f"{file.name}: this is Rust's lock file, not one of Python packages")
        if package := package_named(entry["name"]):
            source, version = table(entry, "source"), entry.get("version")
            if not isinstance(version, str) or _CHECKOUTS & {*entry, *source, str(source.get("type"))}:
                found.append(Claim(package, file.place_of(entry["name"]), hidden=CHECKOUT))
            else:
                where = file.place_of(version)
                found.append(Claim(package, where, version=checked(version, where)))
    return as_alternatives(found)


def of_pipenv(file: File, lock: dict[str, Any]) -> list[Claim]:
    """Pipfile.lock has a section for each category of packages."""
    found = []
    for section in lock:
        for name, entry in table(lock, section).items():
            if package := package_named(name):
                where, version = file.place_of(f'"{name}"'), table(entry).get("version")
                pinned = isinstance(version, str)
                claim = of_specifier(package, where, str(version)) if pinned else Claim(package, where, hidden=CHECKOUT)
                found.append(claim._replace(optional=section != "default"))
    return found
