"""What the user is told once the plan is fixed. This reads a few numbers from the device, once in a run."""

from __future__ import annotations

import logging

import torch

from compatfix import runs
from compatfix.runtime import messages
from compatfix.runtime.state import process
from compatfix.scaling import ACCUMULATION, COUNT, ROUTER, TOKEN_COUNT
from compatfix.scaling.library_loss import COUNTED, MEAN
from compatfix.scaling.plan import LEFT, SCALED, UNDECLARED, Evidence, Plan, Setting
from compatfix.scaling.window import BATCHES, LABELS, SHIFTED, Window

_NOTICEABLE = 1e-4


def tell(
    setting: Setting, plan: Plan, evidence: Evidence | None, window: Window | None, stock: tuple[float, float]
) -> None:
    """`stock` is what the release would have multiplied the loss by: in the gradient, and in the log."""
    process.latest.plan, process.latest.engine = str(plan), plan.engine
    process.latest.loss = {"library": plan.library, "kind": plan.kind, "over": plan.targets and plan.targets.kind}
    messages.say_once(f"plan: {plan}", logging.INFO)
    if plan.kind == LEFT:
        _tell_left(setting, plan)
    elif plan.kind == MEAN:
        _tell_mean(setting, plan, window, stock)
    elif ACCUMULATION in setting.parts and evidence:
        gradient, logged = (one / plan.factor for one in stock)
        if setting.quirks.drops_count and setting.trainer.args.gradient_accumulation_steps > 1:
            messages.acted(ACCUMULATION, f"This release keeps {COUNT} from the loss; the loss is now given it")
        if setting.engine.sharing == setting.engine.replicas == 1 or not plan.targets:
            _tell_scale(gradient, logged)
    if plan.kind == COUNTED and window:
        _tell_counted(setting, plan, window, stock[0])
    if plan.kind == SCALED and evidence and window:
        _ask_about_count(setting, plan, evidence, window)
    if evidence and evidence.library and evidence.library.added and not plan.added_factor:
        runs.stand_aside([ROUTER], f"under {plan.engine} the router's loss cannot be told from the rest")


def _times(factor: float) -> str:
    return f"{factor:.3g}× too large" if factor > 1 else f"only {factor:.3g} of their size"


def _tell_scale(gradient: float, logged: float) -> None:
    wrong = {name: one for name, one in (("logged loss", logged), ("gradient", gradient)) if abs(one - 1) > _NOTICEABLE}
    if len(wrong) == 2 and abs(gradient / logged - 1) < _NOTICEABLE:
        was = f"logged loss and the gradient were {_times(gradient)}"
    else:
        was = " and the ".join(f"{name} was {_times(one).replace('their', 'its')}" for name, one in wrong.items())
    if wrong:
        now = "they are now" if len(wrong) == 2 else "it is now"
        messages.acted(ACCUMULATION, f"The {was}", f"{now} the mean over the window")


def _tell_mean(setting: Setting, plan: Plan, window: Window | None, stock: tuple[float, float]) -> None:
    batches = len(window.batches) if window else setting.trainer.args.gradient_accumulation_steps
    _tell_scale(*(one * batches / plan.factor for one in stock))
    if plan.targets is None or plan.targets == BATCHES or (batches == plan.ranks == setting.engine.replicas == 1):
        return
    sizes = window.sizes(plan.targets) if window else None
    sizes = sizes.tolist() if isinstance(sizes, torch.Tensor) else sizes
    if sizes and min(sizes) != max(sizes):
        was = f"Micro-batches with {min(sizes)} to {max(sizes)} targets weighed the same"
        messages.acted(ACCUMULATION, was, "each now weighs its targets")
    else:
        messages.acted(ACCUMULATION)  # a later window can be uneven


def _tell_counted(setting: Setting, plan: Plan, window: Window, stock: float) -> None:
    if plan.targets and window.count is not None and window.has(plan.targets):
        divided = setting.engine.sharing * setting.engine.replicas > 1
        scale = plan.factor * setting.engine.replicas / stock if divided else 1
        ratio = float(window.recount(plan.targets, scale).value)
        if ratio and abs(ratio - 1) > _NOTICEABLE:
            was = f"By a wrong token count, the first step's loss and gradient were {_times(1 / ratio)}"
            messages.acted(TOKEN_COUNT, was, "the tokens that are scored are now counted")
        else:
            messages.acted(TOKEN_COUNT)
    times = len(window.batches) * plan.ranks
    if plan.added_factor and times > 1:
        fix_id, term = (
            (ACCUMULATION, "AdaLoRA's regulariser") if setting.owners.adalora else (ROUTER, "The router's loss")
        )
        messages.acted(fix_id, f"{term} weighed {times}× too much", "it is now averaged over the window")


def _tell_left(setting: Setting, plan: Plan) -> None:
    reason, trainer = f"{plan.loss} is left as released: {plan.why}", setting.trainer
    if plan.why != UNDECLARED or (trainer.args.gradient_accumulation_steps == plan.ranks == 1):
        runs.stand_aside([ACCUMULATION], reason, quietly="ranks" not in plan.why and COUNT not in plan.why)
        return
    message = (
        f"cannot tell whether {plan.loss} returns one micro-batch's mean or is already scaled for gradient "
        "accumulation, so it is left as this release treats it. Set `trainer.loss_is_scaled_for_ga = False` if it "
        f"is a plain mean, or True if it is divided by {COUNT} or the accumulation steps. Without editing the script: "
        "`compatfix run --loss mean` or `--loss scaled`; `compatfix run --check` tells you which."
    )
    runs.stand_aside([ACCUMULATION], reason, message)


def _ask_about_count(setting: Setting, plan: Plan, evidence: Evidence, window: Window) -> None:
    owners, labels = setting.owners, window.batch.labels
    if owners.known or evidence.count is None or not evidence.stock_count:
        return
    if plan.ranks > 1 and owners.declared is None and not any(one.through_trainer for one in evidence.others):
        messages.say_once(
            f"{plan.loss} is given the count of all ranks, and compatfix cannot tell whether it also multiplies by "
            "their number, as it must. It is left so; `trainer.loss_is_scaled_for_ga = True` confirms that."
        )
    undeclared = owners.shifts is None and TOKEN_COUNT in setting.parts and window.batch.shift_labels is None
    if not undeclared or labels is None or labels.dim() < 2 or not window.has(LABELS):
        return
    if not torch.equal(window.sizes(LABELS), window.sizes(SHIFTED)):
        messages.say_once(
            f"{plan.loss} is your own, so compatfix cannot tell whether it scores labels or labels[..., 1:], and "
            f"leaves {COUNT} as released. The two counts differ on your data. Set `trainer.loss_shifts_labels = True` "
            "if the loss predicts the next token, or False if not."
        )
