"""Where accumulation is configured, the optimizer does not step on every batch."""

from __future__ import annotations

from compatfix.training.watch.seen import Breach, Seen


def breach(seen: Seen) -> Breach | None:
    """A step at the end of the data may rightly be short."""
    steps, wanted = seen.by_hand(), seen.loop.accumulation
    if wanted == 1 or any(step.passes != 1 or step.ends_data for step in steps):
        return None
    return Breach(
        f"each optimizer step has one batch, although gradient_accumulation_steps is {wanted}",
        f"Nothing accumulates, and the loss is still divided by {wanted}",
        "Put the step inside `with accelerator.accumulate(model):`",
    )
