"""Under DDP, the ranks hold the same weights."""

from __future__ import annotations

from compatfix.core.tensors import spread
from compatfix.training.watch.sample import StepSample, listed
from compatfix.training.watch.seen import Breach, Seen, need

_TENSORS, _VALUES = 32, 32

# For some tensors: a few values, and the most that the step moved one.
Fingerprint = dict[str, tuple[list[float], float]]


def fingerprint(step: StepSample, not_shared: set[str]) -> Fingerprint:
    """What a rank sends to the others. Where no real step was taken, it is made of the gradient."""
    names = [name for name in step.values if name not in not_shared]
    found = {}
    for name in names[:: len(names) // _TENSORS + 1]:
        values = step.values[name]
        moved = values.gradient if values.after is None else values.after.float() - values.before.float()
        sent = values.gradient if values.after is None else values.after
        found[name] = spread(sent, _VALUES).float().tolist(), float(moved.abs().max()) if len(moved) else 0
    return found


def breach(seen: Seen) -> Breach | None:
    """The warning, for tensors that are further apart than a small part of a step: devices can round differently."""
    need(seen.loop.engine == "DDP", "the run is not under DDP")
    need(len(seen.ranks) > 1, "no other rank answered")
    ranks, apart = [rank["weights"] for rank in seen.ranks], []
    for name, (values, moved) in ranks[0].items():
        others = [other[name][0] for other in ranks[1:] if name in other]
        if moved and any(abs(one - two) > 0.1 * moved for other in others for one, two in zip(values, other)):
            apart.append(name)
    if not apart:
        return None
    return Breach(
        f"the weights differ between ranks: {listed(apart)}",
        "Gradients are not averaged, so each rank trains a model of its own",
        "Call the model that `prepare` returns, or that compute_loss is given: `model(**inputs)`, not `self.model`",
    )
