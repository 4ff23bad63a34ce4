"""What the user is told once the plan is fixed. This reads a few numbers from the device, once in a run."""

from __future__ import annotations

import logging
from typing import Any

from compatfix.core import guard, messages
from compatfix.core.state import process
from compatfix.training.scaling import ACCUMULATION, COUNT, ROUTER, TOKEN_COUNT, evidence, library_loss
from compatfix.training.scaling.changes import NOTICEABLE
from compatfix.training.scaling.plan import COUNTED, INFERRED, LEFT, MEAN, SCALED, UNDECLARED, LossFacts, Plan
from compatfix.training.scaling.scaler import Scaler
from compatfix.training.scaling.window import BATCHES, LABELS, SHIFTED, Window

OWN_BACKWARD = "a custom backward pass runs before Trainer's"


def with_targets(window: Any, plan: Plan) -> int | None:
    """How many micro-batches of this rank's window hold a target."""
    sizes = window.sizes(plan.targets) if isinstance(window, Window) and plan.targets else None
    return sizes and sum(bool(size) for size in sizes)  # type: ignore[return-value]


def tell(scaler: Scaler, plan: Plan, facts: LossFacts | None, stock: Any, filled: list[Any]) -> None:
    """`stock` is what the release multiplies the loss by, in the gradient and the log. `filled` is by rank."""
    try:
        process.facts.plan = _described(scaler, plan)
        process.facts.loss = {"library": plan.library, "kind": plan.kind, "over": plan.targets and plan.targets.kind}
        messages.say_once(f"plan: {process.facts.plan}", logging.INFO)
        if plan.kind == LEFT:
            _tell_left(scaler, plan)
        elif plan.kind == MEAN:
            _tell_mean(scaler, plan, stock, filled)
        elif facts:
            _tell_scaled(scaler, plan, facts, stock)
        if plan.kind == SCALED and facts and facts.counted and facts.stock_count and not facts.known:
            _ask_about_count(scaler, facts.through_trainer)
        if facts and facts.library and facts.library.added and not plan.added_factor:
            guard.stand_aside([ROUTER], f"under {scaler.engine.name} the router loss cannot be separated from the rest")
    except Exception as error:  # only the message is lost, so the ranks stay alike
        messages.say_once(f"the plan is in force, but could not be described: {guard.describe(error)}.")


def tell_of_change(loss: str) -> None:
    """For an override that starts to change a library's loss."""
    messages.say_once(
        f"{loss} returned the model's loss unchanged in the first micro-batch, and now changes it.\n  The whole loss "
        "is still weighted as the model's loss is.\n  If that is wrong, declare its scaling with "
        "`trainer.loss_is_scaled_for_ga`.",
        any_rank=True,
    )


def _described(scaler: Scaler, plan: Plan) -> str:
    over, since = plan.targets.kind.replace("rows", "examples") if plan.targets else "targets", scaler.quirks.since
    weigh = "equally" if plan.targets == BATCHES else f"by their number of {over}"
    treatment = {
        MEAN: f"is one micro-batch's mean; micro-batches are weighted {weigh}",
        COUNTED: f"is divided by the optimizer step's number of {over}",
        SCALED: "is scaled for accumulation already",
        LEFT: "is left unchanged",
    }[plan.kind] + ("; what the model adds to it is weighted by examples" if plan.added_factor else "")
    ranks = f", averaged over {scaler.ranks} ranks" if scaler.ranks > 1 else ""
    return (
        f"{scaler.owners.name} {treatment} ({plan.why}). Engine: {scaler.engine.name}{ranks}. "
        f"Trainer's own scaling: as {'before 4.46' if since == '0' else f'from {since} on'}."
    )


def _times(factor: float, whose: str = "their") -> str:
    return f"{factor:.3g}× too large" if factor > 1 else f"only {factor:.3g} of {whose} size"


def _tell_scale(gradient: float, logged: float, remark: str = "") -> None:
    wrong = {name: one for name, one in (("logged loss", logged), ("gradient", gradient)) if abs(one - 1) > NOTICEABLE}
    was = " and the ".join(f"{name} was {_times(one, 'its')}" for name, one in wrong.items())
    if len(wrong) == 2 and abs(gradient / logged - 1) < NOTICEABLE:
        was = f"logged loss and the gradient were {_times(gradient)}"
    if wrong:
        now = "they are now" if len(wrong) == 2 else "it is now"
        messages.acted(ACCUMULATION, f"The {was}", f"{now} the mean over the whole batch{remark}")


def _tell_mean(scaler: Scaler, plan: Plan, stock: tuple[float, float], filled: list[Any]) -> None:
    window = scaler.window if isinstance(scaler.window, Window) else None
    size = len(window.batches) if window else scaler.trainer.args.gradient_accumulation_steps
    # A micro-batch without targets adds no gradient, and its loss is NaN, so no factor describes what was logged.
    filled = [size if one is None else one for one in filled]
    means = sum(filled) / (len(filled) if scaler.ranks > 1 else max(sum(map(bool, filled)), 1))
    gradient, logged = (one * (means or size) / plan.factor for one in stock)
    remark = (
        f".\n  {scaler.owners.name} is treated as one micro-batch's mean: {INFERRED}.\n  If it is already scaled for "
        "accumulation, set `trainer.loss_is_scaled_for_ga = True`"
    )
    _tell_scale(gradient, logged if min(filled) == size else 1, remark if plan.why == INFERRED else "")
    sizes = [int(one) for one in window.sizes(plan.targets) or ()] if window and plan.targets else []
    if len(set(sizes)) > 1:
        was = f"Micro-batches with {min(sizes)} to {max(sizes)} loss tokens had the same weight"
        messages.acted(ACCUMULATION, was, "each is now weighted by its number of loss tokens")


def _tell_scaled(scaler: Scaler, plan: Plan, facts: LossFacts, stock: tuple[float, float]) -> None:
    window = scaler.window
    if ACCUMULATION in scaler.parts:
        if scaler.quirks.drops_count and scaler.trainer.args.gradient_accumulation_steps > 1:
            messages.acted(ACCUMULATION, f"This release does not pass {COUNT} to the loss; compatfix now does")
        if not (facts.count_is_divided and plan.targets):
            _tell_scale(stock[0] / plan.factor, stock[1] / plan.factor)
    if plan.kind == COUNTED and plan.targets and window.count is not None:
        by_replica = not facts.by_func and scaler.trainer.label_smoother is None
        scale = plan.factor * (scaler.engine.replicas if by_replica else 1) / stock[0] if facts.count_is_divided else 1
        ratio = float(window.recount(plan.targets).value) * scale
        if ratio and abs(ratio - 1) > NOTICEABLE:
            was = f"Because of a wrong token count, the first step's loss and gradient were {_times(1 / ratio)}"
            messages.acted(TOKEN_COUNT, was, "the loss is now divided by its true number of tokens")
    if plan.added_factor and (times := len(window.batches) * scaler.ranks) > 1:
        fix_id, term = (ACCUMULATION, "AdaLoRA's regulariser") if facts.adalora else (ROUTER, "The router's loss")
        messages.acted(fix_id, f"{term} had {times}× its weight", "it is now averaged over the step's micro-batches")


def _tell_left(scaler: Scaler, plan: Plan) -> None:
    name, matters = scaler.owners.name, scaler.trainer.args.gradient_accumulation_steps * scaler.ranks > 1
    unclear = plan.why in (library_loss.UNCLEAR, evidence.UNEXPECTED, OWN_BACKWARD)
    message = (
        f"cannot tell whether {name} returns one micro-batch's mean, or is scaled for gradient accumulation.\n"
        "  It is left as this release treats it, which may be off by a factor. `compatfix run --check` tells you.\n"
        "  Set `trainer.loss_is_scaled_for_ga = False` for a mean and True otherwise, or use `compatfix run --loss`."
    )
    asks = plan.why == UNDECLARED and matters
    loud = asks or (unclear and matters) or "ranks" in plan.why or (COUNT in plan.why and not unclear)
    guard.stand_aside([ACCUMULATION], f"{name} is left unchanged: {plan.why}", message if asks else "", not loud)


def _ask_about_count(scaler: Scaler, through_trainer: bool) -> None:
    owners, window = scaler.owners, scaler.window
    if scaler.ranks > 1 and owners.declared is None and not through_trainer:
        messages.say_once(
            f"{owners.name} gets a num_items_in_batch summed over all ranks, so it must multiply by the number of "
            "ranks.\n  compatfix cannot tell whether it does, and leaves it unchanged. If it does not, the gradient "
            "is too small.\n  Once it does, set `trainer.loss_is_scaled_for_ga = True`."
        )
    undeclared = owners.shifts is None and TOKEN_COUNT in scaler.parts and window.batch.shift_labels is None
    by_token = undeclared and window.sizes(LABELS) and window.batch.labels.dim() > 1
    if by_token and window.sizes(LABELS) != window.sizes(SHIFTED):
        messages.say_once(
            f"{owners.name} is a custom loss, so compatfix cannot tell whether it uses labels or labels[..., 1:].\n  "
            f"{COUNT} is left unchanged, so the loss may be divided by a slightly wrong count.\n  Set "
            "`trainer.loss_shifts_labels = True` if the loss predicts the next token, or False if not."
        )
