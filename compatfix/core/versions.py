"""Which versions are installed, and which releases a range covers."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from typing import NamedTuple, Optional, Union

from packaging.version import InvalidVersion, Version

from compatfix.core.releases import NEWEST_TESTED, OLDEST_SUPPORTED, RELEASES

CORE = ("transformers", "accelerate", "torch")
OPTIONAL = ("trl", "peft", "torch_xla")
PACKAGES = CORE + OPTIONAL
UNREADABLE = "unreadable"  # it is there, but its version is not known
_LONGEST_VERSION = 100  # characters; Python refuses to convert a number of some thousand digits


class Unpinned(NamedTuple):
    """A package whose version is not known. `candidates` sample what it may be; None means anything."""

    description: str
    candidates: tuple[str, ...] | None = None


Stack = Mapping[str, Optional[Union[str, Unpinned]]]


@cache
def parse(version: str) -> Version | None:
    """The version, or None if the text is not one."""
    try:
        return Version(version) if len(version) <= _LONGEST_VERSION else None
    except InvalidVersion:
        return None


@cache
def release(version: str) -> tuple[int, ...]:
    """The release that a version is or leads up to: (4, 46, 0) for 4.46, 4.46.0.dev0 and 4.46.0+cu121."""
    numbers = Version(version).release
    return numbers + (0,) * (3 - len(numbers))


class Span(NamedTuple):
    """The releases from `first` up to, but without, `fixed`. An end that is left out is open."""

    first: str | None = None
    fixed: str | None = None

    def covers(self, version: str | Unpinned | None) -> bool | None:
        """Whether the version is in the span, or None if that cannot be told.

        A pre-release of `first` counts as `first`. A pre-release of `fixed` may have been cut before the fix.
        """
        if version is None:
            return False
        if isinstance(version, Unpinned):
            outside = version.candidates and all(self.covers(candidate) is False for candidate in version.candidates)
            return False if outside else None
        parsed = parse(version)
        if parsed is None:
            return None
        if self.first and release(version) < release(self.first):
            return False
        if not self.fixed or release(version) < release(self.fixed):
            return True
        return None if release(version) == release(self.fixed) and parsed.is_prerelease else False

    def describe(self, package: str) -> str:
        """For example "transformers 4.46.0-4.48.2"."""
        if not self.fixed:
            return f"{package} {self.first}+" if self.first else package
        last = [one for one in RELEASES.get(package, ()) if self.covers(one)][-1:]
        if not self.first:
            return f"{package} up to {last[0]}" if last else f"{package} below {self.fixed}"
        if not last:
            return f"{package} from {self.first} and below {self.fixed}"
        return f"{package} {self.first}" + ("" if last[0] == self.first else f"-{last[0]}")


def recorded(package: str) -> list[str]:
    """The version in each of the installer's records, in the order of the path. Imports nothing of the package."""
    found = []
    for distribution in metadata.distributions(name=package):
        try:
            # Parsing the whole record, with its README, would be a tenth of compatfix's start-up.
            text = distribution.read_text("METADATA") or str(distribution.metadata)
            found.append(text.partition("\nVersion:")[2].partition("\n")[0].strip() or UNREADABLE)
        except (OSError, ValueError, TypeError, AttributeError):  # not UTF-8, or empty; the error depends on Python
            found.append(UNREADABLE)
    return found


def from_metadata(package: str) -> str | None:
    """The version that the installer recorded. An emptied record that was left behind hides no other."""
    found = recorded(package)
    return next((one for one in found if one != UNREADABLE), UNREADABLE if found else None)


_as_installed = cache(from_metadata)


def loaded(package: str) -> str | None:
    """The version of the code that is imported, which a checkout on the path can make differ from the metadata."""
    version = getattr(sys.modules.get(package), "__version__", None)
    if version == "unknown":  # TRL 0.22.0 looks for a file that its wheel lacks
        return _as_installed(package)
    return str(version) if isinstance(version, str) else None


def loaded_in(package: str, span: Span) -> bool:
    """Whether the imported package is in the span."""
    return bool(span.covers(loaded(package)))


def installed() -> dict[str, str | None]:
    """The version of each package that a fix depends on."""
    return {package: loaded(package) or from_metadata(package) for package in PACKAGES}


def caveats(stack: Stack) -> list[str]:
    """A remark for each package that is outside the tested releases."""
    remarks = []
    for package, newest in NEWEST_TESTED.items():
        version = stack.get(package)
        if isinstance(version, str) and parse(version):
            if release(version) > release(newest):
                remarks.append(f"{package} {version} is newer than any release tested ({newest})")
            elif package in OLDEST_SUPPORTED and release(version) < release(OLDEST_SUPPORTED[package]):
                remarks.append(f"{package} {version} is older than the supported {OLDEST_SUPPORTED[package]}")
    return remarks
