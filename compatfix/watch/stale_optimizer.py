"""The optimizer holds the model's trainable tensors."""

from __future__ import annotations

from compatfix.watch.sample import differ, listed
from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning, unless something else moves those tensors, as a second optimizer would."""
    if not (steps := seen.steps):
        return None
    last = steps[-1]
    names = [name for name in last.unheld if all(name in step.unheld for step in steps)]
    sampled = [[step.values[name] for step in steps if name in step.values] for name in names]
    if not any(sampled) or any(differ(end for one in each for end in (one.before, one.after)) for each in sampled):
        return None
    cause = "They were added or unfrozen after the optimizer was made, or left out of it"
    if last.orphans:
        cause = (
            f"It holds {last.orphans} that the model no longer has: a layer was replaced or resized after it was made"
        )
    return (
        f"the optimizer lacks {len(names)} trainable tensors, which are never updated: {listed(names)}. {cause}. Make "
        "the optimizer from `model.parameters()` after the last change to the model, or freeze them with "
        "`requires_grad_(False)`."
    )
