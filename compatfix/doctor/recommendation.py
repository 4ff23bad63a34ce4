"""One thing to do about a whole stack."""

from __future__ import annotations

from itertools import combinations, product

from compatfix.core import catalogue
from compatfix.core.fix import CHOICE, SERVICE
from compatfix.core.releases import NEWEST_TESTED, OLDEST_SUPPORTED, RELEASES
from compatfix.core.versions import UNREADABLE, Stack, Unpinned, parse, release
from compatfix.doctor.diagnosis import Diagnosis, unsupported

_APPLY = "call compatfix.apply(), or start your script with `compatfix run`"
_CHEAPEST_FIRST = ("peft", "accelerate", "trl", "transformers", "torch")


def recommend(stack: Stack, found: list[Diagnosis]) -> str:
    """Keep the versions where `apply()` fixes all; otherwise the fewest upgrades after which it does."""
    faults = [one for one in found if one.fix.kind != CHOICE]
    if damaged := [name for name, version in stack.items() if is_damaged(version)]:
        return f"Remove the stale dist-info folders of {' and '.join(damaged)}, reinstall, and ask again."
    if old := unsupported(stack):
        wanted = " ".join(f'"{name}>={OLDEST_SUPPORTED[name]}"' for name in old)
        return f"Install {wanted}: the bugs of earlier releases are not known. Then {_APPLY}."
    left = [fault for fault in faults if fault.affected and not fault.mended]
    if any(not one.fix.mends(stack) for one in left):
        moves = _upgrades(stack, {name for one in left if not one.fix.mends(stack) for name in one.fix.packages})
        pins = " ".join(f"{name}=={version}" for name, version in moves.items())
        return f"Install {pins}, and {_APPLY}." if moves else next(one.note for one in left if not one.fix.mends(stack))
    if left:
        return f"Unset COMPATFIX_EXCLUDE and COMPATFIX_DISABLE, and {_APPLY}."
    unsure = {name for fault in faults if fault.affected is None for name in fault.fix.packages}
    if loose := [name for name, version in stack.items() if name in unsure and isinstance(version, Unpinned)]:
        return f"Pin {', '.join(loose)} and ask again. Then {_APPLY}."
    return f"Keep these versions, and {_APPLY}." if any(fault.affected for fault in faults) else ""


def is_damaged(version: str | Unpinned | None) -> bool:
    """Whether the installer's records of a package do not tell its version."""
    return version == UNREADABLE or (isinstance(version, Unpinned) and "dist-info" in version.description)


def _upgrades(stack: Stack, packages: set[str]) -> dict[str, str]:
    fixes = [
        fix
        for fix in catalogue.records().values()
        if fix.kind not in (CHOICE, SERVICE) and (fix.beyond_repair or not fix.hooks)
    ]
    later: dict[str, list[str]] = {}
    for name in (one for one in _CHEAPEST_FIRST if one in packages):
        spans = [spans.get(name) for fix in fixes for spans in (*fix.affects, fix.beyond_repair or {})]
        bounds = {span.fixed for span in spans if span and span.fixed} | {NEWEST_TESTED.get(name, "0")}
        if isinstance(version := stack[name], str) and parse(version):
            known = (
                bound for bound in bounds if bound in RELEASES.get(name, bounds) and release(bound) > release(version)
            )
            later[name] = sorted(known, key=release)
    for size in range(1, len(later) + 1):
        for names in combinations(later, size):
            for versions in product(*(later[name] for name in names)):
                moved = {**stack, **dict(zip(names, versions))}
                if not any(fix.affected(moved) and not fix.mends(moved) for fix in fixes):
                    return dict(zip(names, versions))
    return {}
