"""What `check()` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

CONSISTENT = "consistent under accumulation"
FACTOR = "off by a factor"
DIRECTION = "off in direction"
INHERENT = "scaled right; the rest is inherent in the loss"
BROKEN_INVARIANT = "breaks an invariant"
CANNOT_TELL = "cannot tell"

PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"


class Check(NamedTuple):
    """One of the watch's checks. `detail` is the warning if it failed, and the reason if it was not run."""

    name: str
    status: str
    detail: str = ""


@dataclass(frozen=True)
class Verdict:
    """The outcome of `check()`. Each figure is the accumulated step's, relative to the same rows as one batch.

    `direction` is the distance between the two gradients once they have the same length. `unmended` lists the
    known bugs of this stack that are not fixed in this process, and `warnings` the invariants that the step
    breaks. Where the steps differ, `gradient_factor` is `scale_factor`, the error of scale, times `remaining_factor`.
    `checks` says of each invariant whether it passed, failed or was not run.
    """

    outcome: str
    detail: str
    gradient_factor: float | None = None
    loss_factor: float | None = None
    direction: float | None = None
    advice: str = ""
    unmended: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    scale_factor: float | None = None
    remaining_factor: float | None = None
    checks: tuple[Check, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether nothing is left to fix. Trainer is compared with itself, so a bug in both steps goes unseen."""
        return self.outcome in (CONSISTENT, INHERENT)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        first = "A training check failed." if self.outcome == BROKEN_INVARIANT else f"{self.outcome}: {self.detail}"
        lines = [first, *(f"Warning: {warning}" for warning in self.warnings), self.advice]
        if self.unmended:
            lines.append(f"Known bugs that are not fixed in this process: {', '.join(self.unmended)}.")
        return "\n".join(filter(None, lines))
