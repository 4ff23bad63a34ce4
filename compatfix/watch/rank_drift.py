"""Under DDP, the ranks hold the same weights."""

from __future__ import annotations

from compatfix.watch.sample import StepSample, listed
from compatfix.watch.seen import Seen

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
        found[name] = sent[:: len(sent) // _VALUES + 1].float().tolist(), float(moved.abs().max()) if len(moved) else 0
    return found


def breach(seen: Seen) -> str | None:
    """The warning, for tensors that are further apart than a small part of a step: devices can round differently."""
    ranks, apart = [one["weights"] for one in seen.ranks] or [{}], []
    for name, (values, moved) in ranks[0].items():
        others = [other[name][0] for other in ranks[1:] if name in other]
        if moved and any(abs(one - two) > 0.1 * moved for other in others for one, two in zip(values, other)):
            apart.append(name)
    if not apart:
        return None
    return (
        f"the weights differ between ranks, so each trains a model of its own: {listed(apart)}. Gradients are not "
        "reduced, as happens when a call goes past the DDP wrapper. Call the model that `prepare` returns; in "
        "compute_loss and training_step, the one that is passed in: `model(**inputs)`, not `self.model(**inputs)`."
    )
