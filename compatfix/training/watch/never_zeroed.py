"""A step's gradient is cleared before the next step's is taken."""

from __future__ import annotations

from compatfix.training.watch.seen import Breach, Seen


def breach(seen: Seen) -> Breach | None:
    """If it was left in every step after the first."""
    later = seen.by_hand()[1:]
    if not all(step.carried for step in later):
        return None
    return Breach(
        "the previous step's gradient is still there when a backward pass begins",
        "Gradients keep adding up, so each step also follows old batches",
        "Call `optimizer.zero_grad()` right after `optimizer.step()`",
    )
