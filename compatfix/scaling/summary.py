"""What the user is told once the plan is fixed. This reads a few numbers from the device, once in a run."""

from __future__ import annotations

import logging
from typing import Any

from compatfix.runtime import guard, messages
from compatfix.runtime.state import process
from compatfix.scaling import ACCUMULATION, COUNT, ROUTER, TOKEN_COUNT, evidence, library_loss
from compatfix.scaling.changes import NOTICEABLE
from compatfix.scaling.plan import COUNTED, INFERRED, LEFT, MEAN, SCALED, UNDECLARED, LossFacts, Plan
from compatfix.scaling.scaler import Scaler
from compatfix.scaling.window import BATCHES, LABELS, SHIFTED, Window

OWN_BACKWARD = "a backward pass of your own runs before upstream's"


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
            guard.stand_aside([ROUTER], f"under {scaler.engine.name} the router's loss cannot be told from the rest")
    except Exception as error:  # only the message is lost, so the ranks stay alike
        messages.say_once(f"the plan is in force, but could not be described: {guard.describe(error)}.")


def tell_of_change(loss: str) -> None:
    """For an override that starts to change a library's loss."""
    messages.say_once(
        f"{loss} handed the library's loss back untouched in the first micro-batch, and now changes it. "
        "All of it keeps the weights of the library's loss, unless you set `trainer.loss_is_scaled_for_ga`.",
        any_rank=True,
    )


def _described(scaler: Scaler, plan: Plan) -> str:
    over, since = plan.targets.kind if plan.targets else "targets", scaler.quirks.since
    weigh = "equally" if plan.targets == BATCHES else f"their {over}"
    treatment = {
        MEAN: f"is one micro-batch's mean; micro-batches weigh {weigh}",
        COUNTED: f"is divided by the window's number of {over}",
        SCALED: "is scaled for accumulation already",
        LEFT: "is left as released",
    }[plan.kind] + ("; what the model adds to it weighs its rows" if plan.added_factor else "")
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
        messages.acted(ACCUMULATION, f"The {was}", f"{now} the mean over the window{remark}")


def _tell_mean(scaler: Scaler, plan: Plan, stock: tuple[float, float], filled: list[Any]) -> None:
    window = scaler.window if isinstance(scaler.window, Window) else None
    size = len(window.batches) if window else scaler.trainer.args.gradient_accumulation_steps
    # A micro-batch without targets adds no gradient, and its loss is NaN, so no factor describes what was logged.
    filled = [size if one is None else one for one in filled]
    means = sum(filled) / (len(filled) if scaler.ranks > 1 else max(sum(map(bool, filled)), 1))
    gradient, logged = (one * (means or size) / plan.factor for one in stock)
    remark = (
        f". {scaler.owners.name} is taken for one micro-batch's mean: {INFERRED}. If it is scaled for accumulation "
        "after all, undo this with `trainer.loss_is_scaled_for_ga = True`"
    )
    _tell_scale(gradient, logged if min(filled) == size else 1, remark if plan.why == INFERRED else "")
    sizes = [int(one) for one in window.sizes(plan.targets) or ()] if window and plan.targets else []
    if len(set(sizes)) > 1:
        was = f"Micro-batches with {min(sizes)} to {max(sizes)} targets weighed the same"
        messages.acted(ACCUMULATION, was, "each now weighs its targets")


def _tell_scaled(scaler: Scaler, plan: Plan, facts: LossFacts, stock: tuple[float, float]) -> None:
    window = scaler.window
    if ACCUMULATION in scaler.parts:
        if scaler.quirks.drops_count and scaler.trainer.args.gradient_accumulation_steps > 1:
            messages.acted(ACCUMULATION, f"This release keeps {COUNT} from the loss; the loss is now given it")
        if not (facts.count_is_divided and plan.targets):
            _tell_scale(stock[0] / plan.factor, stock[1] / plan.factor)
    if plan.kind == COUNTED and plan.targets and window.count is not None:
        by_replica = not facts.by_func and scaler.trainer.label_smoother is None
        scale = plan.factor * (scaler.engine.replicas if by_replica else 1) / stock[0] if facts.count_is_divided else 1
        ratio = float(window.recount(plan.targets).value) * scale
        if ratio and abs(ratio - 1) > NOTICEABLE:
            was = f"By a wrong token count, the first step's loss and gradient were {_times(1 / ratio)}"
            messages.acted(TOKEN_COUNT, was, "the tokens that are scored are now counted")
    if plan.added_factor and (times := len(window.batches) * scaler.ranks) > 1:
        fix_id, term = (ACCUMULATION, "AdaLoRA's regulariser") if facts.adalora else (ROUTER, "The router's loss")
        messages.acted(fix_id, f"{term} weighed {times}× too much", "it is now averaged over the window")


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
    guard.stand_aside([ACCUMULATION], f"{name} is left as released: {plan.why}", message if asks else "", not loud)


def _ask_about_count(scaler: Scaler, through_trainer: bool) -> None:
    owners, window = scaler.owners, scaler.window
    if scaler.ranks > 1 and owners.declared is None and not through_trainer:
        messages.say_once(
            f"{owners.name} is given the count of all ranks, and compatfix cannot tell whether it also multiplies by "
            "their number, as it must. It is left so; `trainer.loss_is_scaled_for_ga = True` confirms that."
        )
    undeclared = owners.shifts is None and TOKEN_COUNT in scaler.parts and window.batch.shift_labels is None
    by_token = undeclared and window.sizes(LABELS) and window.batch.labels.dim() > 1
    if by_token and window.sizes(LABELS) != window.sizes(SHIFTED):
        messages.say_once(
            f"{owners.name} is your own, so compatfix cannot tell whether it scores labels or labels[..., 1:].\n"
            f"  {COUNT} is left as released, so the loss may be divided by a slightly wrong count.\n"
            "  Set `trainer.loss_shifts_labels = True` if the loss predicts the next token, or False if not."
        )
