"""For a bug that hit a run: by how much, and what to do."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from compatfix.core.fix import Fix
from compatfix.doctor.circumstances.resuming import best_saved_step
from compatfix.doctor.circumstances.steps import weighs_batches_alike
from compatfix.doctor.folders import scale
from compatfix.doctor.folders.run import SavedRun
from compatfix.source.documents import strings

RETRAIN, REREAD, RELOAD, NOTHING = "retrain", "reread the logs", "load another checkpoint", "nothing"
# The update of these does not change with the gradient's scale.
_SCALE_FREE = ("adam", "adafactor", "lion", "rmsprop", "adagrad", "ademamix")


class Harm(NamedTuple):
    """`action` is one of the four above, and `advice` says it in full."""

    amount: str
    action: str
    advice: str


def _times(factors: set[float]) -> str:
    words = [
        "right" if factor == 1 else f"x{factor:g}" if factor > 1 else f"1/{1 / factor:g} of its size"
        for factor in sorted(factors)
    ]
    return " or ".join(words)


def _is_scale_free(run: SavedRun) -> bool:
    return any(name in "".join(strings(run.option("optim"))) for name in _SCALE_FREE)


def _accumulation(run: SavedRun) -> Harm:
    factors = {one for version in run.releases for one in scale.possible(run, version) or ()}
    gradients, logs = {factor.gradient for factor in factors}, {factor.logged for factor in factors}
    ranks = f" on {run.ranks} ranks" if (run.ranks or 1) > 1 else ""
    amount = (
        f"With {run.accumulation} accumulation steps{ranks} and the model's own loss, the gradient was "
        f"{_times(gradients)} and the logged loss {_times(logs)}."
    )
    if any(weighs_batches_alike(run, version) is not False for version in run.releases):
        amount += " Each micro-batch also had the same weight, however many loss tokens it held."
        if gradients == {1} or not run.has_arguments or _is_scale_free(run):
            advice = (
                "Retrain if your micro-batches differ in their number of loss tokens. Otherwise only the logs are "
                "wrong."
            )
            return Harm(amount, RETRAIN, advice)
    if gradients == {1}:
        return Harm(amount, REREAD, "You need not retrain: only the logs are wrong.")
    if not run.has_arguments:
        return Harm(amount, REREAD, "With AdamW you need not retrain, as only the logs are wrong. With SGD, retrain.")
    if _is_scale_free(run):
        advice = (
            "You need not retrain. The logged loss and grad_norm are wrong, but an adaptive optimizer such as AdamW "
            "cancels a constant factor, so the weights changed little."
        )
        return Harm(amount, REREAD, advice)
    return Harm(
        amount,
        RETRAIN,
        "Retrain: with SGD and similar optimizers, a gradient of the wrong size acts as a wrong learning rate.",
    )


def _window(run: SavedRun) -> Harm:
    steps = run.accumulation or 1
    batches = run.history.batches(steps) or 0
    amount = (
        f"An epoch has {batches} micro-batches, so with {steps} accumulation steps its last {batches % steps} were "
        "dropped or went into the next epoch's first step."
    )
    if batches % steps <= batches / 100:
        return Harm(amount, NOTHING, "You need not retrain: that is at most 1% of an epoch.")
    return Harm(amount, RETRAIN, f"Retrain if {batches % steps / batches:.0%} of an epoch matters.")


def _best_checkpoint(run: SavedRun) -> Harm:
    step = best_saved_step(run)
    if step in (None, run.history.step):
        amount = "The step with the best score has no checkpoint, so the run ended with its last weights."
        if step is None:
            return Harm(amount, RELOAD, "Load the checkpoint that has the best score in the log.")
        return Harm(
            amount,
            NOTHING,
            "Keep this model: no saved checkpoint scored better. Only a new run can recover the best step.",
        )
    name = f"checkpoint-{step}"
    amount = f"The best checkpoint that was saved is {name}, and the run ended with other weights."
    return Harm(amount, RELOAD, f"Load {name}." if name in run.folder.names else f"Retrain, unless you kept {name}.")


def _ranks_apart(run: SavedRun) -> Harm:
    lost = "no gradient" if run.accumulation == 1 else "the last micro-batch of each step"
    amount = f"On {run.ranks} ranks, {lost} was {'ever' if run.accumulation == 1 else 'never'} averaged between them."
    return Harm(amount, RETRAIN, "Retrain: the saved weights are those of the first rank alone.")


def _eval_loss(run: SavedRun) -> Harm:
    return Harm(
        f"eval_loss was {run.ranks} times too large.",
        REREAD,
        f"You need not retrain. Divide eval_loss by {run.ranks}.",
    )


def _rounded_count(run: SavedRun) -> Harm:
    if run.uses("bf16"):
        return Harm("In bf16 the loss was off by up to 0.4%.", NOTHING, "Nothing: that is rounding.")
    if 0 in run.history.logged("loss").values():
        return Harm(
            "In fp16 the token count overflowed, and the loss was 0.", RETRAIN, "Retrain: the model learned nothing."
        )
    return Harm(
        "In fp16 the token count was rounded.", NOTHING, "You need not retrain, unless a step had over 65,504 tokens."
    )


def _router(run: SavedRun) -> Harm:
    times = (run.accumulation or 1) * ((run.ranks or 1) if run.uses("average_tokens_across_devices") else 1)
    advice = f"Retrain, unless a router_aux_loss_coef {times} times as large suits you."
    return Harm(f"The router loss had {times} times its configured weight.", RETRAIN, advice)


def _data_seed(run: SavedRun) -> Harm:
    advice = "You need not retrain. But runs that differ only in data_seed are the same run."
    return Harm("data_seed was ignored, and seed decided the order of the examples.", NOTHING, advice)


def _replayed(run: SavedRun) -> Harm:
    amount = "After the resume, some examples of that epoch were seen twice and others never."
    return Harm(amount, RETRAIN, "Retrain if you need the weights of an uninterrupted run; at most one epoch differs.")


_BY_FIX: dict[str, Callable[[SavedRun], Harm]] = {
    "gradient-accumulation": _accumulation,
    "accumulation-window": _window,
    "best-checkpoint": _best_checkpoint,
    "ddp-last-batch-sync": _ranks_apart,
    "eval-loss-ranks": _eval_loss,
    "rounded-token-count": _rounded_count,
    "router-loss-weight": _router,
    "data-seed": _data_seed,
    **dict.fromkeys(("resume-data-order", "resume-position", "resume-shuffle"), _replayed),
}


def of(fix: Fix, run: SavedRun) -> Harm:
    """What is known of this bug, or else what its severity means."""
    if fix.id in _BY_FIX:
        return _BY_FIX[fix.id](run)
    if fix.severity == "wrong-scale":
        return Harm(fix.summary, REREAD, "You need not retrain: only the logs are wrong.")
    return Harm(fix.summary, RETRAIN, "Retrain, with compatfix.apply().")
