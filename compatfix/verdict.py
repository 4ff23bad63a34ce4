"""What `check()` returns."""

from __future__ import annotations

from dataclasses import dataclass

CONSISTENT = "consistent under accumulation"
FACTOR = "off by a factor"
DIRECTION = "off in direction"
CANNOT_TELL = "cannot tell"


@dataclass(frozen=True)
class Verdict:
    """The outcome of `check()`. Each figure is the accumulated step's, relative to the same rows as one batch.

    `direction` is the distance between the two gradients once they have the same length. `unmended` lists the
    known faults of this stack that are not mended in this process.
    """

    outcome: str
    detail: str
    gradient_factor: float | None = None
    loss_factor: float | None = None
    direction: float | None = None
    advice: str = ""
    unmended: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the two steps agreed. That compares Trainer with itself, so a fault in both goes unseen."""
        return self.outcome == CONSISTENT

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{self.outcome}: {self.detail}", self.advice]
        if self.unmended:
            lines.append(f"Known faults that are not mended in this process: {', '.join(self.unmended)}.")
        return "\n".join(filter(None, lines))
