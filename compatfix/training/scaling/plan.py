"""The plan of a run: what its loss is taken for. `decide` makes it from plain facts, once, and all ranks `agree`."""

from __future__ import annotations

from typing import NamedTuple

from compatfix.training.scaling import ACCUMULATION, COUNT, PARTS, ROUTER, TOKEN_COUNT
from compatfix.training.scaling.window import BATCHES, ROWS, Targets

MEAN = "mean"  # of one micro-batch
COUNTED = "counted"  # a sum that is divided by Trainer's count for the window
SCALED = "scaled"  # for accumulation, by the user
LEFT = "left"  # as the release treats it

UNDECLARED = "it is a custom loss with no declared scaling"
INFERRED = "it is one of torch's means, and nothing in it divides by num_items_in_batch or the accumulation steps"


class LibraryLoss(NamedTuple):
    """What a loss is that a library made."""

    kind: str
    targets: Targets | None = None  # None where they are not the batch's labels
    added: bool = False  # a micro-batch's mean, such as a router's loss, was added to a counted loss
    why: str = "it is a library's"


class LossFacts(NamedTuple):
    """What one rank knows once it has the first loss."""

    parts: frozenset[str] = frozenset(PARTS)  # the fixes that are on
    ranks: int = 1  # that the mean is to be over
    # What Trainer does.
    counted: bool = False  # it handed out a count
    stock_count: bool = False  # that is its own, and a library's loss was given no other
    count_is_of: Targets | None = None  # where that is known
    count_is_divided: bool = False  # by the GPUs, or by the ranks that share a batch
    multiplier: int = 1  # that its compute_loss put on this loss, for the ranks or the GPUs
    takes_as_mean: bool = False
    # What the user or their library declares.
    scaled: bool | None = None  # `loss_is_scaled_for_ga`
    declared: bool | None = None  # the same, or else what a variable says of the user's own loss
    declared_targets: Targets | None = None
    known: str = ""  # MEAN or COUNTED, for the trainer of a library that we know
    opted_out: bool = False  # it is said to take no count
    loss_func: bool = False  # there is a compute_loss_func
    old_signature: bool = False  # the override is from before 4.46
    # What the first loss and its code show.
    library: LibraryLoss | None = None  # if no code but a library's had a hand in it
    separable: bool = False  # its counted part can be told from what was added to it
    adalora: bool = False
    by_func: bool = False  # compute_loss_func made it
    through_trainer: bool = False  # upstream's compute_loss was called on the way
    uses_count: bool = False
    ignores_count: bool = False  # whatever its code does with the count, the loss looks like one micro-batch's mean
    lacks_count: bool = False  # it uses a count, and this release has none
    cannot_count: bool = False  # a model made it that cannot read the count
    plain_mean: bool = False  # see `own_mean`
    obstacle: str = ""  # a reason to leave it, whatever it is


class Plan(NamedTuple):
    """How each micro-batch's loss is weighted.

    A MEAN weighs its part of the window's `targets`. A COUNTED loss is recounted, if there are `targets`. A SCALED one
    is used as it is. Each is then multiplied by `factor`.
    """

    kind: str
    why: str
    targets: Targets | None = None
    factor: float = 1
    added_factor: float | None = None  # the same for a mean that was added to a counted loss, which weighs its rows
    library: bool = False

    @property
    def totals(self) -> list[Targets]:
        """What a window must count, and the ranks add up."""
        return [one for one in (self.targets, ROWS if self.added_factor else None) if one and one != BATCHES]


def decide(facts: LossFacts) -> Plan:
    """The plan for one rank's facts."""
    found = facts.library
    if facts.obstacle:
        return Plan(LEFT, facts.obstacle)
    # A declaration holds even against what the library does.
    if found and (facts.scaled is None or found.kind == (COUNTED if facts.scaled else MEAN)):
        return _for_librarys_loss(facts, found)._replace(library=True)
    return _for_users_loss(facts) if ACCUMULATION in facts.parts else Plan(LEFT, "by exclusion")


def agree(ranks: list[LossFacts]) -> Plan:
    """One plan for all ranks. If the loss is a library's only on some, it is the user's on all."""
    if not ranks:
        return Plan(LEFT, "you override training_step")
    for each in (ranks, [rank._replace(library=None) for rank in ranks]):
        if len(plans := set(map(decide, each))) == 1:
            return plans.pop()
    return Plan(LEFT, "the ranks computed it in different ways")


def _for_librarys_loss(facts: LossFacts, found: LibraryLoss) -> Plan:
    mends_scale, undo = ACCUMULATION in facts.parts, 1 / facts.multiplier
    if found.kind == LEFT:
        return Plan(LEFT, found.why)
    if found.kind == MEAN:
        return Plan(MEAN, found.why, found.targets or ROWS, undo) if mends_scale else Plan(LEFT, "by exclusion")
    whole = not facts.count_is_divided
    recounts = facts.stock_count and TOKEN_COUNT in facts.parts and not (whole and found.targets == facts.count_is_of)
    targets = found.targets if recounts else None
    if not mends_scale:
        return Plan(COUNTED, found.why, targets) if targets and whole else Plan(LEFT, "by exclusion")
    factor = facts.ranks * undo if targets or (facts.stock_count and whole) else 1
    added = facts.separable and (facts.adalora or (found.added and ROUTER in facts.parts))
    return Plan(COUNTED, found.why, targets, factor, undo if added else None)


def _for_users_loss(facts: LossFacts) -> Plan:
    """Undeclared, it gets one factor that never depends on the data, or none. The first rule that fits holds."""
    undo, declared_targets = 1 / facts.multiplier, facts.declared_targets

    def mean(why: str, targets: Targets | None = None) -> Plan:
        counted = facts.library is not None and facts.library.kind == COUNTED  # then the multiplier is due
        return Plan(MEAN, why, targets or BATCHES, 1 if counted else undo)

    if facts.declared is False:
        return mean("declared", declared_targets or ROWS)
    if facts.declared is None and facts.by_func and facts.plain_mean:
        return mean(INFERRED, declared_targets)
    if facts.declared is None and facts.by_func and facts.ignores_count:
        return Plan(LEFT, UNDECLARED)
    if (facts.declared or facts.loss_func) and facts.lacks_count:
        return Plan(LEFT, f"this release has no {COUNT} to scale it by")
    if facts.by_func and facts.counted and facts.count_is_divided and facts.uses_count and facts.stock_count:
        return Plan(COUNTED, f"it uses {COUNT}", declared_targets or facts.count_is_of, facts.ranks * undo)
    if facts.declared or facts.loss_func:
        multiplied = facts.by_func and facts.counted and not (facts.count_is_divided and facts.ranks > 1)
        return Plan(SCALED, "declared", factor=facts.ranks * undo if multiplied else 1)
    if facts.known == COUNTED and facts.counted:
        return Plan(SCALED, "it is a library's")
    if facts.known:
        return mean("it is a library's", ROWS)
    if facts.opted_out:
        return mean("it does not take num_items_in_batch", declared_targets)
    if facts.old_signature:
        return mean("it has the signature from before 4.46")
    if facts.takes_as_mean:
        return mean("Trainer treats it as a mean")
    if facts.cannot_count:
        return mean("the model cannot read num_items_in_batch")
    if facts.counted and facts.uses_count and not facts.ignores_count:
        return Plan(SCALED, f"it uses {COUNT}")
    return mean(INFERRED, declared_targets) if facts.plain_mean else Plan(LEFT, UNDECLARED)
