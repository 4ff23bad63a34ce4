"""What to do about a step that differs from one batch's."""

from __future__ import annotations

from compatfix.core import functions
from compatfix.core.protocols import Trainer
from compatfix.core.state import process
from compatfix.training.scaling import ACCUMULATION
from compatfix.training.scaling.owners import Owners, runs_own_backward

INHERENT = (
    "That is inherent in a loss whose mean does not split over examples, as with class weights, where each "
    "micro-batch is divided by its own sum of weights, or with in-batch negatives. No declaration removes it."
)
_UNKNOWN_FAULT = (
    "The loss is the library's own, and no fix covers this. Please report it with `compatfix doctor --json`."
)


def near(factor: float, expected: float) -> bool:
    """Whether a measured factor is that one."""
    return 0.8 < factor / expected < 1.25


def has_own_code(trainer: Trainer) -> bool:
    """Whether the user's code has a part in the loss or the step."""
    owners = Owners(trainer)
    return owners.users_code or callable(owners.loss_func) or not functions.is_upstream(trainer.training_step)


def for_factor(trainer: Trainer, gradient: float, logged: float, parts: int) -> str:
    """For an error of scale. The advice ends in the line to add."""
    apply = "" if ACCUMULATION in process.applied else "compatfix.apply(); "
    if not has_own_code(trainer):
        return "The loss is the library's own. Fix it with: compatfix.apply()" if apply else _UNKNOWN_FAULT
    if runs_own_backward(trainer):
        return "Your training_step runs its own backward pass, so it must divide by the accumulation steps itself."
    for scaled, factor, what in (
        (False, parts, "one micro-batch's mean"),
        (True, 1 / parts, "scaled already, or a sum"),
    ):
        if near(gradient, factor) or near(logged, factor):
            flag = f"`compatfix run --loss {'scaled' if scaled else 'mean'}`"
            return f"Your loss is {what}. Use {flag}, or fix it with: {apply}trainer.loss_is_scaled_for_ga = {scaled}"
    return for_direction(trainer, None)


def for_direction(trainer: Trainer, shifts: bool | None) -> str:
    """For wrong weights among the micro-batches. `shifts` is the declaration that was seen to fix them, if any."""
    if shifts is not None:
        return (
            "Your loss is a mean over labels, and the micro-batches hold different numbers of them. Use `compatfix "
            f"run --shifts-labels {'yes' if shifts else 'no'}`, or fix it with: trainer.loss_shifts_labels = {shifts}"
        )
    if has_own_code(trainer):
        return (
            "Either your loss weights micro-batches equally although they hold different numbers of loss tokens "
            "(set trainer.loss_is_scaled_for_ga = False, and check again), or it does not split over examples, as "
            "with in-batch negatives."
        )
    if ACCUMULATION not in process.applied:
        return "The micro-batches are weighted wrongly. Fix it with: compatfix.apply()"
    return "The loss does not split over examples (a router loss, in-batch negatives), or depends on the padding."
