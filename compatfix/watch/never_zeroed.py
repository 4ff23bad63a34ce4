"""A step's gradient is cleared before the next step's is taken."""

from __future__ import annotations

from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning, if it was left in every step after the first."""
    later = seen.steps[1:]
    if not later or not all(step.carried for step in later):
        return None
    return (
        f"in {len(later)} of {len(later)} steps, the gradient of the step before was still there when the backward "
        "pass began, so it keeps adding up. Call `optimizer.zero_grad()` right after `optimizer.step()`."
    )
