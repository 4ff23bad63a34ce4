"""The versions that this Python would import. The installer's record can be stale, so the code has the last word."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from importlib import util

from compatfix.core import versions
from compatfix.core.versions import UNREADABLE, Stack, Unpinned, parse, release

_VERSION = re.compile(rb"""^__version__(?: *: *str)? *= *["']([^"'\n]+)["']""", re.MULTILINE)
_HEAD = 2**16  # bytes of a file in which the version is looked for


def read_stack() -> tuple[Stack, list[str]]:
    """The stack, and a remark on each package whose record is wrong."""
    stack: dict[str, str | Unpinned | None] = {}
    remarks, folders = [], _record_folders()
    for package in versions.PACKAGES:
        in_code = _in_code(package)
        own = [folder for folder in folders or () if re.split(r"-\d|\.", folder)[0].replace("-", "_") == package]
        if folders is not None and own == ([f"{package}-{in_code}.dist-info"] if in_code else []):
            stack[package] = in_code  # the usual case, in which importlib.metadata would take a third of the time
            continue
        stack[package] = recorded = versions.from_metadata(package)
        if in_code and not (recorded and parse(recorded) and release(recorded) == release(in_code)):
            stack[package] = in_code
            if recorded:
                remarks.append(f"the code of {package} is {in_code}, but its dist-info folder says {recorded[:40]}")
        elif recorded and not parse(recorded):
            stack[package] = UNREADABLE
        elif recorded and not in_code and len(rivals := _side_by_side(package)) > 1:
            stack[package] = Unpinned(f"{' or '.join(rivals)}, by its dist-info folders", rivals)
    return stack, remarks


def _record_folders() -> list[str] | None:
    """The names of the installers' records on the path; None if the path has an archive or an egg."""
    found = []
    for place in filter(os.path.exists, (one or os.curdir for one in sys.path)):
        try:
            found += [name.lower() for name in os.listdir(place) if name.lower().endswith("-info")]
        except OSError:
            return None
    return None if "egg-info" in found else found


def _in_code(package: str) -> str | None:
    """The `__version__` that the package's source spells out. Nothing is imported."""
    with suppress(ImportError, ValueError):
        spec = util.find_spec(package)
        for name in ("__init__.py", "version.py") if spec and spec.origin else ():
            with suppress(OSError), open(os.path.join(os.path.dirname(spec and spec.origin or ""), name), "rb") as file:
                found = _VERSION.search(file.read(_HEAD))
                if found and parse(version := found[1].decode("ascii", "replace")):
                    return version
    return None


def _side_by_side(package: str) -> tuple[str, ...]:
    """The versions of the records in the first folder that has any. An upgrade that was cut short leaves two."""
    from importlib import metadata

    folders = [distribution.locate_file("") for distribution in metadata.distributions(name=package)]
    if len(folders) < 2:
        return ()
    beside = {one for one, folder in zip(versions.recorded(package), folders) if folder == folders[0] and parse(one)}
    return tuple(sorted(beside, key=release))
