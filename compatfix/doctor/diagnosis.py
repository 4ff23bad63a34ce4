"""What the records say about one stack of versions. Imports nothing of the stack."""

from __future__ import annotations

from dataclasses import dataclass

from compatfix.core import catalogue, settings
from compatfix.core.fix import SERVICE, SEVERITIES, Fix
from compatfix.core.releases import OLDEST_SUPPORTED, RELEASES
from compatfix.core.versions import Span, Stack, Unpinned, caveats, parse, release


@dataclass(frozen=True)
class Diagnosis:
    """One fix on one stack. `fixed_in` and `nearest` map a package to a release of it that lacks the bug."""

    fix: Fix
    affected: bool | None
    mended: bool
    note: str
    fixed_in: dict[str, str]
    nearest: dict[str, str]
    is_declined: bool = False  # the project's settings leave its fix out

    @property
    def remains(self) -> bool:
        """Whether the bug is there after `apply()`, and the project has not chosen that."""
        return bool(self.affected) and not self.mended and not self.is_declined


def diagnose(stack: Stack) -> list[Diagnosis]:
    """Every fix, worst first."""
    excluded = _turned_off(stack)
    found = [_diagnose(fix, stack, excluded) for fix in catalogue.records().values() if fix.kind != SERVICE]
    return sorted(found, key=lambda one: list(SEVERITIES).index(one.fix.severity))


def _turned_off(stack: Stack) -> dict[str, str]:
    """For each fix that the settings turn off, or that requires such a one, the reason."""
    only, excluded, _ = settings.choose()
    left_out = catalogue.INDEX.keys() - catalogue.with_requirements(catalogue.INDEX if only is None else only)
    excluded = {**dict.fromkeys(left_out, settings.IN_PROJECT), **excluded}
    needed = {one for one in excluded.keys() & catalogue.INDEX if catalogue.load(one).affected(stack) is not False}
    causes = {fix_id: sorted(needed & catalogue.with_requirements([fix_id])) for fix_id in catalogue.INDEX}
    return {fix_id: f"{off[0]} is excluded {excluded[off[0]]}." for fix_id, off in causes.items() if off}


def unsupported(stack: Stack) -> list[str]:
    """The packages that are older than any supported release."""
    found = []
    for name, oldest in OLDEST_SUPPORTED.items():
        version = stack.get(name)
        versions = version.candidates if isinstance(version, Unpinned) else version and [version]
        if versions and all(parse(one) and release(one) < release(oldest) for one in versions):
            found.append(name)
    return found


def affected(fix: Fix, stack: Stack) -> bool | None:
    """Whether the stack has the bug. A range that starts at the oldest supported release may go further back."""
    verdict = fix.affected(stack)
    if verdict is False and (raised := {name: OLDEST_SUPPORTED[name] for name in unsupported(stack)}):
        starts = [
            spans[name].first == oldest for spans in fix.affects for name, oldest in raised.items() if name in spans
        ]
        return None if any(starts) and fix.affected({**stack, **raised}) is not False else False
    return verdict


def _diagnose(fix: Fix, stack: Stack, excluded: dict[str, str]) -> Diagnosis:
    present = affected(fix, stack)
    if present is False:
        elsewhere = "torch_xla" in fix.packages and fix.affected({**stack, "torch_xla": "2"})
        note = "It does not concern this machine: torch_xla is not installed." if elsewhere else ""
        return Diagnosis(fix, False, False, note, {}, {})
    off = excluded.get(fix.id)
    notes = [f"Note: {remark}." for remark in caveats({name: stack.get(name) for name in fix.packages})]
    if present is None:
        notes.insert(0, _doubt(fix, stack))
    if not fix.mends(stack):
        notes.insert(0, fix.advice)
    elif off:
        notes.insert(0, off)
    mends = fix.mends(stack) and fix.affected(stack) is not False  # apply() keeps to the range
    ways_out = {name: _without(fix, stack, name) for name in fix.packages}
    later, nearest = ({name: found[which] for name, found in ways_out.items() if found[which]} for which in (0, 1))
    is_declined = mends and settings.IN_PROJECT in (off or "")
    return Diagnosis(fix, present, mends and not off, " ".join(notes), later, nearest, is_declined)


def _doubt(fix: Fix, stack: Stack) -> str:
    open_ended = {name: version for name in fix.packages if isinstance(version := stack.get(name), Unpinned)}
    reasons = [f"{name} is {version.description}" for name, version in open_ended.items()]
    reasons += [f"{name} is older than any release that was measured" for name in unsupported(stack)]
    reason = " and ".join(reasons) or "a version is a pre-release at the boundary, or unreadable; apply() leaves it"
    return f"Cannot tell: {reason}. Affected: {fix.releases()}."


def _without(fix: Fix, stack: Stack, package: str) -> tuple[str, str]:
    """The next release of one package that ends the bug while the others stay, and the closest; "" for none."""
    spans = [spans[package] for spans in fix.affects if package in spans]
    bounds = sorted({span.fixed for span in spans if span.fixed}, key=release)
    releases = RELEASES.get(package, bounds)
    version = stack.get(package)

    def first_good(candidates: list[str]) -> str:
        return next((candidate for candidate in candidates if fix.affected({**stack, package: candidate}) is False), "")

    if not isinstance(version, str) or not parse(version):
        last = first_good(bounds[-1:]) if all(span.fixed for span in spans) else ""
        return last, last
    later = first_good([bound for bound in bounds if release(bound) >= release(version)])
    # A range that starts at the oldest supported release was not measured below it.
    starts = [releases.index(span.first) for span in spans if span.first in releases[1:]]
    before = [releases[index - 1] for index in sorted(starts, reverse=True)]
    earlier = first_good([one for one in before if Span(OLDEST_SUPPORTED.get(package), version).covers(one)])
    if not earlier or not later:
        return later, later or earlier
    place = sum(release(one) < release(version) for one in releases)
    return later, later if releases.index(later) - place <= place - releases.index(earlier) else earlier
