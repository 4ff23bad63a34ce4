"""What one line says about a package's version, and the stack that all such lines add up to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from compatfix.core import catalogue
from compatfix.core.releases import RELEASES
from compatfix.core.versions import CORE, PACKAGES, Stack, Unpinned, parse, release
from compatfix.source.files import BadInput, name_of

MAX_CLAUSES = 500
CHECKOUT = "installed from a URL or folder"

_NAMES = {str(canonicalize_name(name)): name for name in PACKAGES}
_CONDA_NAMES = dict.fromkeys(("pytorch", "pytorch-cpu", "pytorch-gpu"), "torch")


class Claim(NamedTuple):
    """A `version`, a range in `specifier`, why the version is `hidden`, or that the package is `absent`.

    A `conditional` claim may not hold where the stack is installed. An `optional` one, from an extra or a group, holds
    unless others contradict it. A `constraint` does not ask for the package. A `guess` counts only where no other does.
    """

    package: str
    where: str
    version: str = ""
    specifier: str = ""
    hidden: str = ""
    absent: bool = False
    conditional: bool = False
    optional: bool = False
    constraint: bool = False
    guess: bool = False


def package_named(name: object, conda: bool = False) -> str | None:
    """The package in any spelling of its name, if a fix depends on it."""
    canonical = canonicalize_name(name) if isinstance(name, str) else ""
    return _NAMES.get(canonical) or (_CONDA_NAMES.get(canonical) if conda else None)


def checked(version: str, where: str) -> str:
    """The version, if it is one."""
    if not parse(version):
        raise BadInput(f"{where}: {version[:40]!r}{'...' * (len(version) > 40)} is not a version")
    return version


def of_specifier(package: str, where: str, specifier: str) -> Claim:
    """The claim of a range in pip's notation, which may be a pin."""
    try:
        clauses = list(SpecifierSet(specifier))
    except InvalidSpecifier as error:
        raise BadInput(f"{where}: {specifier[:40]!r} is not a range of versions") from error
    for one in clauses:
        checked(one.version.removesuffix(".*"), where)
    pins = [clause.version for clause in clauses if clause.operator in ("==", "===") and parse(clause.version)]
    return Claim(package, where, version=pins[0]) if pins else Claim(package, where, specifier=specifier)


def unread(where: str, what: str) -> list[Claim]:
    """Requirements that are not at hand can name any package."""
    return [Claim(package, where, hidden=f"left to {what}", guess=True) for package in PACKAGES]


def as_alternatives(claims: Iterable[Claim]) -> list[Claim]:
    """For a list that can hold one package several times, as a lock for several platforms does."""
    once: dict[str, dict[str, Claim]] = {}
    for one in claims:
        once.setdefault(one.package, {}).setdefault(one.version.partition("+")[0] or one.specifier, one)
    return [kind._replace(conditional=len(kinds) > 1) for kinds in once.values() for kind in kinds.values()]


def resolve(claims: Iterable[Claim], paths: Sequence[str]) -> Stack:
    """The stack. A core package that no line names may still come in as a dependency, so it is unknown."""
    distinct: dict[Claim, Claim] = {}
    clauses = 0
    for one in claims:
        if distinct.setdefault(one._replace(where=""), one) is one:
            clauses += one.specifier.count(",") + 1
        if clauses > MAX_CLAUSES:
            raise BadInput(f"{one.where}: more than the limit of {MAX_CLAUSES} conditions on versions")
    found = list(distinct.values())
    if all(one.guess for one in found):
        if found:
            raise BadInput(f"{found[0].where}: the versions are {found[0].hidden}, so there is nothing to audit")
        names = ", ".join(PACKAGES)
        raise BadInput(f"{', '.join(map(name_of, paths))}: names none of {names}, so there is nothing to audit")
    return {name: _with_options(name, [one for one in found if one.package == name]) for name in PACKAGES}


def _with_options(package: str, claims: list[Claim]) -> str | Unpinned | None:
    claims = [claim for claim in claims if not claim.guess] or claims
    try:
        return _resolve(package, claims)
    except BadInput:
        required = _resolve(
            package, [claim._replace(conditional=claim.conditional or claim.optional) for claim in claims]
        )
        pins = tuple(dict.fromkeys(claim.version for claim in claims if claim.version))
        if isinstance(required, Unpinned) and len(pins) > 1:
            return Unpinned(f"{' or '.join(pins)}, depending on the extra or group", required.candidates)
        return required


def _resolve(package: str, claims: list[Claim]) -> str | Unpinned | None:
    if package not in CORE and all(claim.constraint for claim in claims):
        return None
    if not claims:
        return Unpinned("not listed")
    certain = [claim for claim in claims if not claim.conditional]
    if all(claim.absent for claim in claims):
        return None
    for one in certain or claims:
        if one.hidden:
            return Unpinned(one.hidden)
    if not certain:
        versions = tuple(dict.fromkeys(claim.version for claim in claims))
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
    """Versions in the range, oldest first: at least one from each stretch between the boundaries of the records."""
    spans = [spans[package] for fix in catalogue.records().values() for spans in fix.affects if package in spans]
    points = {
        "0",
        "999",
        *RELEASES.get(package, ()),
        *(end for span in spans for end in (span.first, span.fixed) if end),
    }
    for named in (one.version.removesuffix(".*") for one in allowed):
        major, minor, micro, *_ = release(named)
        points |= {named, f"{major}.{minor}.{micro + 1}"}
        if any(numbers := (major, minor, micro)):  # the last that an upper bound admits
            last = max(place for place, number in enumerate(numbers) if number)
            points.add(".".join(map(str, (*numbers[:last], numbers[last] - 1, 999, 999)[:3])))
    return tuple(sorted(allowed.filter(filter(parse, points), prereleases=True), key=release)) or None
