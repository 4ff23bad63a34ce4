"""Where accumulation is configured, the optimizer does not step on every batch."""

from __future__ import annotations

from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning. A step at the end of the data may rightly be short."""
    steps, wanted = seen.steps, seen.loop.accumulation
    if wanted == 1 or len(steps) < 2 or any(step.passes != 1 or step.ends_data for step in steps):
        return None
    return (
        f"{len(steps)} of {len(steps)} steps had one batch, although gradient_accumulation_steps is {wanted}. So "
        f"nothing accumulates, and the loss is still divided by {wanted}. Put the step inside "
        "`with accelerator.accumulate(model):`."
    )
