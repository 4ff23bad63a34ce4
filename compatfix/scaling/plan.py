"""The plan of a run: what its loss is taken for. It is decided once, in the first micro-batch, and by all ranks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from compatfix.runs.engines import Engine
from compatfix.runtime import functions
from compatfix.runtime.protocols import Tensor, Trainer
from compatfix.scaling import ACCUMULATION, COUNT, ROUTER, TOKEN_COUNT, library_loss
from compatfix.scaling.library_loss import COUNTED, MEAN, SUM, LibraryLoss
from compatfix.scaling.observer import Sighting
from compatfix.scaling.owners import Owners
from compatfix.scaling.quirks import Quirks
from compatfix.scaling.window import BATCHES, LABELS, PRESHIFTED, ROWS, SHIFTED, Batch, Targets

SCALED, LEFT = "scaled", "left"
UNDECLARED = "it is your own, and declares nothing"


@dataclass(frozen=True)
class Plan:
    """How each micro-batch's loss is weighted.

    A MEAN weighs its part of the window's `targets`. A COUNTED loss was divided by Trainer's count, and is recounted
    if there are `targets`. A SCALED one is used as it is. Each is then multiplied by `factor`. A loss that is LEFT
    goes through the release untouched.
    """

    loss: str
    engine: str
    release: str  # the first with this one's quirks
    ranks: int  # that the mean is over
    kind: str = LEFT
    why: str = ""
    targets: Targets | None = None
    factor: float = 1
    added_factor: float | None = None  # for a mean that the library added to a counted loss, which weighs its rows
    library: bool = False

    @property
    def gathers(self) -> tuple[Targets, ...]:
        """The totals that the ranks exchange for each window."""
        kinds = (self.targets, ROWS if self.added_factor else None) if self.ranks > 1 else ()
        return tuple(one for one in kinds if one and one != BATCHES)

    def __str__(self) -> str:
        over = self.targets.kind if self.targets else "targets"
        treatment = {
            MEAN: "is one micro-batch's mean; micro-batches weigh "
            + ("equally" if self.targets == BATCHES else f"their {over}"),
            COUNTED: f"is divided by the window's number of {over}",
            SCALED: "is scaled for accumulation already",
            LEFT: "is left as released",
        }[self.kind]
        added = "; what the model adds to it weighs its rows" if self.added_factor else ""
        ranks = f", averaged over {self.ranks} ranks" if self.ranks > 1 else ""
        release = f"from {self.release} on" if self.release != "0" else "before 4.46"
        setting = f"Engine: {self.engine}{ranks}. Trainer's own scaling: as {release}."
        return f"{self.loss} {treatment}{added} ({self.why}). {setting}"


class Setting(NamedTuple):
    """What is known of a run before its first loss."""

    trainer: Trainer
    parts: frozenset[str]
    owners: Owners
    engine: Engine
    quirks: Quirks
    ranks: int

    def left(self, why: str) -> Plan:
        """The plan that changes nothing."""
        return Plan(self.owners.name, self.engine.name, self.quirks.since, self.ranks, LEFT, why)

    def multiplier(self, sighting: Sighting | None) -> int:
        """What upstream's `compute_loss` has multiplied this loss by."""
        return self.quirks.multiplier(self.trainer, sighting.count) if sighting and sighting.through_trainer else 1


class Evidence(NamedTuple):
    """What the first micro-batch showed."""

    batch: Batch
    count: Tensor | int | None  # type: ignore[assignment]  # what training_step was given
    stock_count: bool  # that is Trainer's own count, and the library's loss, if any, was given no other
    sighting: Sighting | None  # of the loss that compute_loss returned
    library: LibraryLoss | None  # what that loss is, if it is a library's
    others: list[Sighting]  # of every loss on the way to it
    old_signature: bool


def decide(setting: Setting, evidence: Evidence) -> tuple[Plan, Plan]:
    """This rank's plan, and the one for when another rank does not find the loss to be a library's."""
    users = _for_users_loss(setting, evidence) if ACCUMULATION in setting.parts else setting.left("by exclusion")
    found, scaled = evidence.library, setting.owners.scaled
    if found is None or (scaled is not None and found.kind != (COUNTED if scaled else MEAN)):
        return users, users  # a declaration holds, even against what the library does
    return _for_librarys_loss(setting, evidence, found), users


def agree(setting: Setting, proposals: list[tuple[Plan, Plan] | None]) -> Plan:
    """One plan from every rank's. A rank has none if its micro-batch did not reach upstream's `backward`."""
    made = [one for one in proposals if one is not None]
    if not made:
        return setting.left("training_step is your own")
    for choice in ([plan for plan, _ in made], [plan for _, plan in made]):
        if len(set(choice)) == 1:
            return choice[0]
    return setting.left("the ranks computed it in different ways")


def declared_targets(owners: Owners, batch: Batch) -> Targets | None:
    """The labels that `loss_shifts_labels` says are scored."""
    if owners.shifts is None:
        return None
    return LABELS if not owners.shifts else SHIFTED if batch.shift_labels is None else PRESHIFTED


def _for_librarys_loss(setting: Setting, evidence: Evidence, found: LibraryLoss) -> Plan:
    plan, parts = replace(setting.left("it is a library's"), library=True), setting.parts
    multiplier = setting.multiplier(evidence.sighting)
    if found.kind == SUM:
        return replace(plan, why="it is a sum over its batch")
    if found.kind == MEAN:
        if ACCUMULATION not in parts:
            return replace(plan, why="by exclusion")
        return replace(plan, kind=MEAN, targets=found.targets or ROWS, factor=1 / multiplier)
    whole = setting.engine.sharing == setting.engine.replicas == 1  # otherwise Trainer has divided its count
    targets = found.targets if evidence.stock_count and TOKEN_COUNT in parts else None
    if targets == _counted_by_trainer(setting, evidence.batch) and whole:
        targets = None
    if ACCUMULATION not in parts:
        return replace(plan, kind=COUNTED, targets=targets) if targets and whole else replace(plan, why="by exclusion")
    factor = setting.ranks / multiplier if targets or (evidence.stock_count and whole) else 1
    added = (found.added and ROUTER in parts) or (setting.owners.adalora and evidence.sighting is not None)
    separable = setting.engine.replicas == 1 and evidence.sighting is not None and len(evidence.sighting.calls) == 1
    added_factor = 1 / multiplier if added and separable else None
    return replace(plan, kind=COUNTED, targets=targets, factor=factor, added_factor=added_factor)


def _counted_by_trainer(setting: Setting, batch: Batch) -> Targets | None:
    """What Trainer's count is known to be the number of, so that it need not be counted again."""
    shifts = getattr(setting.trainer, "_loss_shifts_labels", False)  # from 5.10
    return SHIFTED if shifts and batch.shift_labels is None else None


def _for_users_loss(setting: Setting, evidence: Evidence) -> Plan:
    """Undeclared, it gets one factor that undoes the release's own error, or none. The first rule that fits holds."""
    owners, quirks, count, sighting = setting.owners, setting.quirks, evidence.count, evidence.sighting
    multiplier = setting.multiplier(sighting)

    def mean(why: str, targets: Targets = BATCHES) -> Plan:
        counted = evidence.library is not None and evidence.library.kind == COUNTED  # then the multiplier is due
        return replace(setting.left(why), kind=MEAN, targets=targets, factor=1 if counted else 1 / multiplier)

    def scaled(why: str, factor: float = 1) -> Plan:
        return replace(setting.left(why), kind=SCALED, factor=factor)

    if owners.declared is False:
        return mean("declared", declared_targets(owners, evidence.batch) or ROWS)
    if owners.declared or owners.loss_func is not None:
        if not quirks.draws_windows and functions.reads(owners.compute_loss, COUNT):
            return setting.left(f"this release has no {COUNT} to scale it by")
        whole = setting.engine.sharing == setting.engine.replicas == 1
        by_func = owners.loss_func is not None and sighting is not None and sighting.through_trainer
        return scaled("declared", setting.ranks / multiplier if by_func and count is not None and whole else 1)
    if owners.known and owners.known.smooths_to_mean and setting.trainer.label_smoother is not None:
        return replace(mean("it is a library's", SHIFTED), factor=1 / quirks.multiplier(setting.trainer, count))
    if owners.known and owners.known.divides_by_count and count is not None:
        return scaled("it is a library's")
    if owners.known or (owners.opted_out and owners.library_trainer):
        return mean("it is a library's", ROWS)
    if owners.opted_out:
        return mean("it takes no count", declared_targets(owners, evidence.batch) or BATCHES)
    if evidence.old_signature:
        return mean("it has the signature from before 4.46")
    # 4.46.2 to 4.47.1 divide only the log, so a loss that is divided by hand has the right gradient there.
    if quirks.is_mean(setting.trainer, count) and (quirks.divides_gradient or not quirks.draws_windows):
        return mean("Trainer takes it for one")
    from_model = sighting is not None and (sighting.source is None or sighting.source.smoothing is None)
    if from_model and not _model_can_count(owners, sighting):
        return mean("the model cannot read the count")
    if count is not None and _uses_count(owners, evidence):
        return scaled(f"it uses {COUNT}")
    return setting.left(UNDECLARED)


def _model_can_count(owners: Owners, sighting: Sighting | None) -> bool:
    forward, module = owners.model.forward, owners.model._modules.get("loss_function")
    if not functions.takes_any_keyword(forward) and COUNT not in functions.names(forward):
        return False
    if module is None or not functions.is_upstream(forward) or sighting is None:
        return True
    if any(library_loss.uses_count(call) is not None for call in sighting.calls):
        return True  # the module does not fit, so the stock loss ran
    return sighting.count is not None and functions.reads(module.forward, COUNT, through_keywords=True)


def _uses_count(owners: Owners, evidence: Evidence) -> bool:
    given = [one for one in evidence.others if one.count is not None]
    if any(library_loss.uses_count(call) for one in given for call in one.calls):
        return True
    if any(one.source and one.source.smoothing and one.source.smoothing.get(COUNT) is not None for one in given):
        return True
    if given:  # an override that hands the count on is no evidence; the code that it reached is
        return any(functions.reads(function, COUNT) for function in owners.model_code())
    return owners.overridden and functions.reads(owners.compute_loss, COUNT)
