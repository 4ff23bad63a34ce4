"""What the records say about one stack of versions. Imports nothing of the stack."""

from __future__ import annotations

from dataclasses import dataclass

from . import catalogue
from .fix import SEVERITIES, Fix
from .releases import OLDEST_SUPPORTED, RELEASES
from .versions import Span, Stack, Unpinned, caveats, parse, release


@dataclass(frozen=True)
class Diagnosis:
    """One fix on one stack. `fixed_in` and `nearest` map a package to a release of it that lacks the fault."""

    fix: Fix
    affected: bool | None
    mended: bool
    note: str
    fixed_in: dict[str, str]
    nearest: dict[str, str]


def diagnose(stack: Stack) -> list[Diagnosis]:
    """Every fix, worst first."""
    excluded = catalogue.excluded_by_environment()
    found = [_diagnose(fix, stack, excluded) for fix in catalogue.FIXES]
    return sorted(found, key=lambda one: list(SEVERITIES).index(one.fix.severity))


def _diagnose(fix: Fix, stack: Stack, excluded: dict[str, str]) -> Diagnosis:
    affected = fix.affected(stack)
    if affected is False:
        elsewhere = "torch_xla" in fix.packages and fix.affected({**stack, "torch_xla": "2"})
        note = "It does not concern this machine: torch_xla is not installed." if elsewhere else ""
        return Diagnosis(fix, False, False, note, {}, {})
    needed = [catalogue.BY_ID[one] for one in sorted(catalogue.with_requirements([fix.id]))]
    off = [one.id for one in needed if one.id in excluded and one.affected(stack) is not False]
    notes = [f"Note: {remark}." for remark in caveats({name: stack.get(name) for name in fix.packages})]
    if affected is None:
        notes.insert(0, _doubt(fix, stack))
    if not fix.mends(stack):
        notes.insert(0, fix.advice)
    elif off:
        notes.insert(0, f"{off[0]} is excluded {excluded[off[0]]}.")
    later = {name: found for name in fix.packages if (found := _without(fix, stack, name, later_only=True))}
    nearest = {name: found for name in fix.packages if (found := _without(fix, stack, name, later_only=False))}
    return Diagnosis(fix, affected, fix.mends(stack) and not off, " ".join(notes), later, nearest)


def _doubt(fix: Fix, stack: Stack) -> str:
    open_ended = {name: version for name in fix.packages if isinstance(version := stack.get(name), Unpinned)}
    reasons = [f"{name} is {version.description}" for name, version in open_ended.items()]
    reason = " and ".join(reasons) or "a version is a pre-release at the boundary, or unreadable; apply() leaves it"
    return f"Cannot tell: {reason}. Affected: {fix.releases()}."


def _without(fix: Fix, stack: Stack, package: str, later_only: bool) -> str | None:
    """The closest release of one package that ends the fault while the others stay."""
    bounds = {spans[package].fixed or "" for spans in fix.affects if package in spans} - {""}
    releases = RELEASES.get(package) or sorted(bounds, key=release)
    supported = Span(OLDEST_SUPPORTED.get(package))
    # A range that starts at the oldest supported release was not measured below it.
    good = [one for one in releases if supported.covers(one) and fix.affected({**stack, package: one}) is False]
    version = stack.get(package)
    if not isinstance(version, str) or not parse(version):
        last_bad = max((releases.index(one) for one in releases if one not in good), default=-1)
        return releases[last_bad + 1] if bounds and last_bad + 1 < len(releases) else None
    place = sum(release(one) < release(version) for one in releases)
    candidates = [one for one in good if not later_only or releases.index(one) >= place]
    return min(reversed(candidates), key=lambda one: abs(releases.index(one) - place), default=None)
