"""`check(trainer)`: the same rows as accumulated micro-batches and as one batch, through the user's own trainer."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import transformers

from compatfix.checking import sample, trial
from compatfix.checking.sample import CannotTell
from compatfix.checking.trial import Difference
from compatfix.core import catalogue
from compatfix.core.record import OLD_CODE
from compatfix.report import APPLIED, PENDING
from compatfix.runtime import activation, functions, models
from compatfix.runtime.state import process
from compatfix.scaling import ACCUMULATION, engines
from compatfix.verdict import CANNOT_TELL, CONSISTENT, DIRECTION, FACTOR, Verdict

_UNKNOWN_FAULT = "The loss is upstream's own, and no fix covers this. Please report it with `compatfix doctor --json`."


def check(trainer: Any) -> Verdict:
    """See `compatfix.check`."""
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"check() takes a transformers.Trainer, not a {type(trainer).__name__}")
    try:
        verdict = _compare(trainer)
    except CannotTell as reason:
        verdict = Verdict(CANNOT_TELL, str(reason))
    except Exception as error:  # the user's code can raise anything, and the check must not end their run
        verdict = Verdict(CANNOT_TELL, f"a trial step failed with {type(error).__name__}: {error}")
    left = (one.id for one in activation.status() if one.affected and one.state not in (APPLIED, PENDING))
    return dataclasses.replace(verdict, unmended=tuple(one for one in left if catalogue.BY_ID[one].kind != OLD_CODE))


def _refuse_what_cannot_be_undone(trainer: Any) -> None:
    engine = engines.of(trainer)
    backend = engines.unknown(trainer) if engine is None else None if engine.whole_tensors else engine.name
    if backend:
        raise CannotTell(f"a trial step under {backend} could not be undone. Run the check on one plain device.")
    if trainer.is_in_train:
        raise CannotTell("the trainer is in the middle of train(). Run the check before or after it.")
    if trainer.train_dataset is None and functions.is_upstream(trainer.get_train_dataloader):
        raise CannotTell("the trainer has no train_dataset.")


def _compare(trainer: Any) -> Verdict:
    _refuse_what_cannot_be_undone(trainer)
    batch_size, steps = trainer.args.per_device_train_batch_size, trainer.args.gradient_accumulation_steps
    if batch_size == steps == 1:
        raise CannotTell("with one row a step, there is nothing to split without using more memory than your run.")
    parts = max(steps, 2)
    rows = max(batch_size // parts, 1)
    whole, micro_batches = sample.take(trainer, parts, rows)

    reference = trial.Reference(trainer, whole)
    found = reference.compare(micro_batches)
    tolerance = trial.tolerance(trainer)
    figures = (found.gradient_factor, found.loss_factor, found.direction)
    detail = (
        f"{parts} micro-batches of {rows} against one batch of {parts * rows} rows: gradient x{figures[0]:.3g}, "
        f"logged loss x{figures[1]:.3g}, direction {found.direction:.1%} apart."
    )
    if steps == 1:
        detail += " Your own run does not accumulate."
    if any("BatchNorm" in type(module).__name__ for module in trainer.model.modules()):
        detail += " Batch norm was frozen for this: in training, it makes micro-batches differ from one batch."
    if found.within(tolerance):
        return Verdict(CONSISTENT, f"{detail} This compares Trainer with itself, not with plain PyTorch.", *figures)
    if not reference.compare([whole], seed=1).within(tolerance):
        raise CannotTell("the loss is random even without dropout: the same batch gave two different gradients.")
    constant = steps in found.constants & reference.constants or _divides_by_literal(trainer, steps)
    if steps > 1 and constant and _own_code(trainer):
        raise CannotTell(
            f"your loss is divided by {steps} whatever the accumulation steps are, so one batch is no yardstick for "
            "it. Set `trainer.loss_is_scaled_for_ga = True` if that is its scaling for accumulation, and False if it "
            "is part of the loss itself."
        )
    # Wrong weights among the micro-batches change the length a little too; a scaling fault changes it far more.
    scaled = max(abs(math.log(abs(factor) or 1e-30)) for factor in figures[:2]) > max(tolerance, 2 * found.direction)
    if scaled or found.direction < tolerance or _near(figures[1], parts):
        return Verdict(FACTOR, detail, *figures, advice=_advice_for_factor(trainer, found, parts))
    return Verdict(DIRECTION, detail, *figures, advice=_advice_for_direction(trainer))


def _near(factor: float, expected: float) -> bool:
    return 0.8 < factor / expected < 1.25


def _own_code(trainer: Any) -> list[Any]:
    code = [getattr(trainer, name, None) for name in ("compute_loss", "training_step", "compute_loss_func")]
    code.append(models.unwrap(trainer.model).forward)
    return [one for one in code if callable(one) and not functions.is_upstream(one)]


def _divides_by_literal(trainer: Any, steps: int) -> bool:
    """For a `training_step` that runs its own backward pass, whose loss is not seen."""
    step = trainer.training_step
    return (
        not functions.is_upstream(step) and functions.mentions(step, "backward") and functions.divides_by(step, steps)
    )


def _advice_for_factor(trainer: Any, found: Difference, parts: int) -> str:
    apply = "" if ACCUMULATION in process.applied else "compatfix.apply(); "
    if not _own_code(trainer):
        return "The loss is upstream's own. Mend it with: compatfix.apply()" if apply else _UNKNOWN_FAULT
    if not functions.is_upstream(trainer.training_step) and functions.mentions(trainer.training_step, "backward"):
        return "Your training_step runs its own backward pass, so it must divide by the accumulation steps itself."
    if _near(found.gradient_factor, parts) or _near(found.loss_factor, parts):
        return f"Your loss is one micro-batch's mean. Mend it with: {apply}trainer.loss_is_scaled_for_ga = False"
    if _near(found.gradient_factor, 1 / parts):
        return f"Your loss is scaled already, or is a sum. Mend it with: {apply}trainer.loss_is_scaled_for_ga = True"
    return _advice_for_direction(trainer)


def _advice_for_direction(trainer: Any) -> str:
    if _own_code(trainer):
        return (
            "Either your loss weighs micro-batches equally although they hold different numbers of targets (sum it "
            "and divide by num_items_in_batch), or it does not split over rows, as with in-batch negatives."
        )
    if ACCUMULATION not in process.applied:
        return "The micro-batches are weighted wrongly. Mend it with: compatfix.apply()"
    return "The loss does not split over rows (a router's loss, in-batch negatives), or depends on the padding."
