"""What `apply()` and `status()` return."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

PENDING = "pending"
APPLIED = "applied"
NOT_NEEDED = "not needed"
EXCLUDED = "excluded"
FAILED = "failed"
DISPLACED = "displaced"


@dataclass(frozen=True)
class FixStatus:
    """One fix in this process. `affected` is None where the versions do not tell.

    One that is applied is installed. It has `acted` once it has changed an outcome, where it may give its `proof`.
    """

    id: str
    state: str
    affected: bool | None
    detail: str = ""
    acted: bool = False
    proof: str = ""

    def __str__(self) -> str:
        return (
            f"{self.id}: {self.state}" + ", and has acted" * self.acted + (f" ({self.detail})" if self.detail else "")
        )


@dataclass(frozen=True, repr=False)
class Report:
    """Every fix's status: iterate over it, or index it by fix id.

    `plan` says how the latest run's loss was treated, `changes` what differed from stock, `warnings` what the
    watch found, and `resume` how that run was resumed.
    """

    packages: Mapping[str, str | None]
    fixes: tuple[FixStatus, ...]
    plan: str = ""
    changes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    resume: str = ""

    def __iter__(self) -> Iterator[FixStatus]:
        return iter(self.fixes)

    def __getitem__(self, fix_id: str) -> FixStatus:
        return {fix.id: fix for fix in self.fixes}[fix_id]

    def ids(self, *states: str) -> list[str]:
        """The ids of the fixes that are in one of these states."""
        return [fix.id for fix in self.fixes if fix.state in states]

    def __repr__(self) -> str:
        counts = Counter(fix.state for fix in self.fixes)
        lines = [
            ", ".join(f"{name} {version}" for name, version in self.packages.items() if version),
            ", ".join(f"{count} {state}" for state, count in counts.most_common()),
            f"acted: {', '.join(fix.id for fix in self.fixes if fix.acted) or 'none'}",
            *(str(fix) for fix in self.fixes if fix.state in (FAILED, DISPLACED) or fix.id == "watch"),
            f"{len(self.warnings)} warnings. print() lists every fix",
        ]
        return "<Report: " + "\n  ".join(lines) + ">"

    def __str__(self) -> str:
        plan = [f"{name}: {text}" for name, text in (("plan", self.plan), ("resume", self.resume)) if text]
        return "\n".join([*map(str, self.fixes), *plan, *(f"warning: {warning}" for warning in self.warnings)])
