"""What one line says about a package's version, and the stack that all such lines add up to."""

from __future__ import annotations

from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from compatfix.core import catalogue
from compatfix.core.releases import RELEASES
from compatfix.core.versions import CORE, PACKAGES, Stack, Unpinned, parse, release
from compatfix.doctor.sources.files import BadInput

_NAMES = {str(canonicalize_name(name)): name for name in PACKAGES}


class Claim(NamedTuple):
    """A `version`, a range in `specifier`, a `source` that hides the version, or that the package is `absent`.

    A `conditional` claim may not hold where the stack is installed. A `constraint` does not ask for the package.
    """

    package: str
    where: str
    version: str = ""
    specifier: str = ""
    source: str = ""
    absent: bool = False
    conditional: bool = False
    constraint: bool = False


def package_named(name: str) -> str | None:
    """The package in any spelling of its name, if a fix depends on it."""
    return _NAMES.get(canonicalize_name(name))


def checked(version: str, where: str) -> str:
    """The version, if it is one."""
    if not parse(version):
        raise BadInput(f"{where}: {version[:40]!r} is not a version")
    return version


def resolve(claims: list[Claim]) -> Stack:
    """The stack. A core package that no line names may still come in as a dependency, so it is unknown."""
    return {name: _resolve(name, [one for one in claims if one.package == name]) for name in PACKAGES}


def _resolve(package: str, claims: list[Claim]) -> str | Unpinned | None:
    if package not in CORE and all(one.constraint for one in claims):
        return None
    if not claims:
        return Unpinned("not listed")
    certain = [one for one in claims if not one.conditional]
    if all(one.absent for one in claims):
        return None
    for one in certain or claims:
        if one.source:
            return Unpinned(f"installed from {one.source}")
    if not certain:
        versions = tuple(dict.fromkeys(one.version for one in claims))
        listed = " or ".join(versions) if all(versions) else "a range"
        return Unpinned(f"{listed}, depending on the platform", versions if all(versions) else None)
    allowed = SpecifierSet(",".join(one.specifier for one in certain))
    pins = [one for one in certain if one.version]
    if not pins:
        return Unpinned(f"a range, {allowed}" if allowed else "not pinned", _sample(package, allowed))
    pin = max(pins, key=lambda one: len(one.version))  # 2.5.0+cu121 satisfies ==2.5.0
    for other in certain:
        wanted = SpecifierSet(f"=={other.version}" if other.version else other.specifier)
        if not wanted.contains(pin.version, prereleases=True):
            raise BadInput(f"{other.where}: {package}{wanted} contradicts {pin.version} at {pin.where}")
    return pin.version


def _sample(package: str, allowed: SpecifierSet) -> tuple[str, ...] | None:
    """Versions in the range, at least one from each stretch between the boundaries of the records."""
    spans = [spans[package] for fix in catalogue.FIXES for spans in fix.affects if package in spans]
    points = {
        "0",
        "999",
        *RELEASES.get(package, ()),
        *(end for span in spans for end in (span.first, span.fixed) if end),
    }
    for named in (one.version.removesuffix(".*") for one in allowed):
        if parse(named):
            major, minor, micro, *_ = release(named)
            points |= {named, f"{major}.{minor}.{micro + 1}"}
    return tuple(sorted(point for point in points if allowed.contains(point, prereleases=True))) or None
