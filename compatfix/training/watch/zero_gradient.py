"""Some step has a gradient other than zero."""

from __future__ import annotations

from compatfix.training.watch.seen import Breach, Seen, need


def breach(seen: Seen) -> Breach | None:
    """A step without any label is for `no-labels`."""
    steps = seen.with_gradients()
    need(len(steps) > 1, "it needs two optimizer steps")
    if not all(step.is_zero and step.labelled is not False for step in steps):
        return None
    return Breach(
        f"the gradient is exactly zero in each of {len(steps)} steps",
        "Nothing is learned",
        "Otherwise make the rewards of one prompt's rollouts differ, or look for a loss that is multiplied by 0",
        "rewards that are rare at first",
    )
