"""`check(trainer)`: the same rows as accumulated micro-batches and as one batch, through the user's own trainer."""

from __future__ import annotations

import dataclasses
import math
from contextlib import suppress
from typing import Any

import transformers

from compatfix.core import activation, catalogue, functions, source
from compatfix.core.fix import CLASH, FAULT
from compatfix.core.invariants import INVARIANTS
from compatfix.core.patching import Shadow
from compatfix.core.protocols import Trainer
from compatfix.core.state import Facts, process
from compatfix.report import APPLIED, PENDING
from compatfix.training.check import advice, generating, sample, trial
from compatfix.training.check.sample import CannotTell
from compatfix.training.check.trial import Difference, Reference
from compatfix.training.runs import engines
from compatfix.training.runs.batches import field
from compatfix.training.runs.trainer_loop import TrainerLoop
from compatfix.training.scaling import ACCUMULATION
from compatfix.training.scaling.owners import Owners, runs_own_backward
from compatfix.training.scaling.plan import INFERRED
from compatfix.training.watch import no_end_token, watching
from compatfix.training.watch.seen import Seen
from compatfix.verdict import (
    BROKEN_INVARIANT,
    CANNOT_TELL,
    CONSISTENT,
    DIRECTION,
    FACTOR,
    FAILED,
    INHERENT,
    NOT_RUN,
    Check,
    Verdict,
)


def check(trainer: Trainer) -> Verdict:
    """See `compatfix.check`."""
    return examine(trainer)[0]


def examine(trainer: Trainer) -> tuple[Verdict, Seen]:
    """The verdict, and what the watch saw on the way to it."""
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"check() takes a transformers.Trainer, not a {type(trainer).__name__}")
    checks: list[Check] = []
    watched = [Seen(TrainerLoop(trainer))]
    facts = Facts(trial=True)
    try:
        _refuse_what_cannot_be_undone(trainer)
        with process.within(facts):
            verdict = _compare(trainer, checks, watched)
    except CannotTell as reason:
        verdict = Verdict(CANNOT_TELL, str(reason))
    except Exception as error:  # the user's code can raise anything, and the check must not end their run
        verdict = Verdict(CANNOT_TELL, f"a trial step failed with {type(error).__name__}: {error}")
    checks = checks or [Check(name, NOT_RUN, "no trial step was taken") for name in INVARIANTS]
    warnings = tuple(check.detail for check in checks if check.status == FAILED)
    if warnings and (verdict.ok or verdict.outcome == CANNOT_TELL):
        verdict = dataclasses.replace(verdict, outcome=BROKEN_INVARIANT)
    with process.within(facts):  # what was turned off for this trainer as it is now, and not in an earlier run
        left = [one.id for one in activation.status() if one.affected and one.state not in (APPLIED, PENDING)]
    unmended = tuple(one for one in left if catalogue.load(one).kind in (FAULT, CLASH))
    return dataclasses.replace(verdict, unmended=unmended, warnings=warnings, checks=tuple(checks)), watched[-1]


def _refuse_what_cannot_be_undone(trainer: Trainer) -> None:
    engine = engines.of(trainer)
    if engine is None or not engine.whole_tensors:
        name = engine.name if engine else engines.unknown(trainer)
        raise CannotTell(
            f"a trial step under {name} could not be undone. Run the check on one plain device or under DDP: what it "
            "finds about your loss holds under every engine that compatfix supports."
        )
    if trainer.is_in_train:
        raise CannotTell("the trainer is in the middle of train(). Run the check before or after it.")
    if trainer.train_dataset is None and functions.is_upstream(trainer.get_train_dataloader):
        raise CannotTell("the trainer has no train_dataset.")


def _compare(trainer: Trainer, checks: list[Check], watched: list[Seen]) -> Verdict:
    batch_size, steps = trainer.args.per_device_train_batch_size, trainer.args.gradient_accumulation_steps
    parts = 1 if batch_size == steps == 1 else max(steps, 2)
    rows = max(batch_size // parts, 1) * max(trainer.args.n_gpu, 1)
    whole, micro_batches = (generating if generating.generates(trainer) else sample).take(trainer, parts, rows)
    watched.append(trial.watched(trainer, _enough_for_the_watch(trainer, micro_batches, rows)))
    checks += watching.checks(watched[-1])
    if parts == 1:
        raise CannotTell("with one example a step, there is nothing to split without using more memory than your run.")

    reference = Reference(trainer, whole)
    process.facts.aside.clear()  # one batch is not the run's step
    found, tolerance = reference.compare(micro_batches), trial.tolerance(trainer)
    figures = (found.gradient_factor, found.loss_factor, found.direction)
    detail = f"{parts} micro-batches of {rows} against one batch of {parts * rows} examples: {found}."
    if steps == 1:
        detail += " Your own run does not accumulate."
    if any("BatchNorm" in type(module).__name__ for module in trainer.model.modules()):
        detail += " Batch norm was frozen for this: in training, it makes micro-batches differ from one batch."
    if found.within(tolerance):
        return Verdict(CONSISTENT, detail, *figures)
    _refuse_without_yardstick(trainer, reference, found, whole)

    # Copies of one batch have one mean however they are weighted, so all that they show is the error of scale.
    scale = reference.compare([whole] * parts)
    rest = Difference(figures[0] / scale.gradient_factor, figures[1] / scale.loss_factor, figures[2], set())
    sizes: dict[str, Any] = {"scale_factor": scale.gradient_factor, "remaining_factor": rest.gradient_factor}
    if max(abs(math.log(abs(one))) for one in (scale.gradient_factor, scale.loss_factor)) > tolerance:
        if not rest.within(tolerance):
            detail += (
                f" The advice fixes the error of scale: gradient x{scale.gradient_factor:.3g}, logged loss "
                f"x{scale.loss_factor:.3g}. The rest comes from how the loss weights its examples, and may be "
                f"inherent in it: {rest}."
            )
        line = advice.for_factor(trainer, scale.gradient_factor, scale.loss_factor, parts)
        return Verdict(FACTOR, detail, *figures, advice=line, **sizes)
    owners = Owners(trainer)
    is_mean = (owners.users_code and owners.declared is False) or INFERRED in process.facts.plan
    if is_mean and ACCUMULATION in process.applied:
        shifts = _declaration_that_mends(trainer, reference, micro_batches) if owners.shifts is None else None
        if shifts is None:
            return Verdict(INHERENT, f"{detail} The scale is x1. {advice.INHERENT}", *figures, **sizes)
        return Verdict(DIRECTION, detail, *figures, advice=advice.for_direction(trainer, shifts), **sizes)
    return Verdict(DIRECTION, detail, *figures, advice=advice.for_direction(trainer, None), **sizes)


def _enough_for_the_watch(trainer: Trainer, micro_batches: list[Any], rows: int) -> list[Any]:
    """More micro-batches of that size, if a check needs more examples than these hold and the data has them."""
    if len(micro_batches) * rows < no_end_token.ENOUGH and not generating.generates(trainer):
        with suppress(CannotTell):
            return sample.take(trainer, math.ceil(no_end_token.ENOUGH / rows), rows)[1]
    return micro_batches


def _refuse_without_yardstick(trainer: Trainer, reference: Reference, found: Difference, whole: object) -> None:
    steps = trainer.args.gradient_accumulation_steps
    if not reference.compare([whole], seed=1).within(trial.tolerance(trainer)):
        raise CannotTell("the loss is random even without dropout: the same batch gave two different gradients.")
    in_step = runs_own_backward(trainer) and source.divides_by(trainer.training_step, steps)
    if steps > 1 and (in_step or steps in found.constants & reference.constants) and advice.has_own_code(trainer):
        raise CannotTell(
            f"your loss is divided by {steps} whatever the accumulation steps are, so it cannot be compared with one "
            "large batch. Set `trainer.loss_is_scaled_for_ga = True` if that is its scaling for accumulation, and "
            "False if it is part of the loss itself."
        )


def _declaration_that_mends(trainer: Trainer, reference: Reference, micro_batches: list[Any]) -> bool | None:
    """The value of `loss_shifts_labels` with which the two steps agree, if there is one."""
    if field(micro_batches[0], "labels") is None:
        return None
    for shifts in (True, False):
        with Shadow(trainer, "loss_shifts_labels", shifts), suppress(CannotTell):  # a shift can leave no label
            if reference.compare(micro_batches).within(trial.tolerance(trainer)):
                return shifts
    return None
