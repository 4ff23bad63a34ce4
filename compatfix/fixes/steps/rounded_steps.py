"""Up to 4.51 Trainer plans `epochs * (batches // accumulation steps)` steps, and stops short of the epochs asked for.

It keeps that number in a local variable, and before 4.46 also its count of micro-batches. So for the one statement
that uses it, an argument is a number that gives the right answer, and then puts the plain one back.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix
from compatfix.core.versions import Span, loaded_in
from compatfix.runtime import messages
from compatfix.runtime.patching import Shadow
from compatfix.runtime.state import process
from compatfix.scaling import SCALER

_ID = "rounded-steps"


def _answer_once(run: runs.Run, name: str, operator: str, answer: int) -> None:
    def operate(number: object, other: object) -> int:
        shadow.__exit__()
        return answer

    plain = getattr(run.trainer.args, name)
    shadow = Shadow(run.trainer.args, name, type(name, (type(plain),), {operator: operate})(plain))
    run.enter_context(shadow)


def _steps(epochs: float, batches: int, size: int, can_end_early: bool) -> tuple[int, int]:
    """The steps that the epochs take, and the size of a last window that Trainer would not step on by itself."""
    if loaded_in("transformers", Span("4.46.0")):
        return math.ceil(epochs * math.ceil(batches / size)), 0
    total = math.ceil(epochs * batches)
    if batches < size:  # it steps at the end of such an epoch as well
        return sum(seen % size == 0 or seen % batches == 0 for seen in range(1, total + 1)), 0
    if can_end_early and epochs % 1 == 0:
        return math.ceil(total / size), total % size
    return (math.ceil if total + size <= math.ceil(epochs) * batches else math.floor)(total / size), 0


def _ends_before(scheduler: Any, released: int, steps: int) -> bool:
    """Whether a scheduler of the user's own has run out by then. Past its end, one raises and another rises again."""
    lengths = (getattr(scheduler, name, None) for name in ("total_steps", "T_max"))
    try:
        spent = any(rule(released) < 1e-12 or rule(steps - 1) < 0 for rule in getattr(scheduler, "lr_lambdas", ()))
    except Exception:
        spent = True
    inner = getattr(scheduler, "_schedulers", [])[-1:]
    return (
        spent
        or any(one is not None and one < steps for one in lengths)
        or any(_ends_before(one, released, steps) for one in inner)
    )


def _plan(run: runs.Run, get_train_dataloader: Callable[[], Any]) -> Any:
    from transformers.trainer_utils import has_length

    trainer, loader = run.trainer, get_train_dataloader()
    size, epochs = trainer.args.gradient_accumulation_steps, trainer.args.num_train_epochs
    if trainer.args.max_steps > 0 or not has_length(loader) or len(loader) % size == 0:
        return loader
    if runs.kept_for(trainer, _ID):
        return loader  # the steps are planned, and a callback asks for a loader
    run.keep(_ID, True)
    rolling = getattr(runs.kept_for(trainer, SCALER), "window", None)
    released = math.ceil(epochs * max(len(loader) // size, 1))
    steps, rest = _steps(epochs, len(loader), size, rolling is not None)
    if steps <= released:
        return loader
    if not trainer._created_lr_scheduler and _ends_before(trainer.lr_scheduler, released, steps):
        runs.stand_aside(
            [_ID], f"the epochs take {steps} steps, and your scheduler was made for fewer. Give it that many"
        )
        return loader
    _answer_once(run, "num_train_epochs", "__mul__", steps)
    was = f"{released} steps were planned, which end short of the {epochs:g} epochs asked for"
    messages.acted(_ID, was, f"there are now {steps}")
    if rolling and rest:
        rolling.ends_early = lambda held: held == rest and trainer.state.global_step == steps - 1
        rolling.ended_early = partial(_answer_once, run, "gradient_accumulation_steps", "__rmod__", 0)
    return loader


def _start(run: runs.Run) -> None:
    if loaded_in("transformers", Span("4.46.0")) and "accumulation-window" not in process.applied:
        return  # then the release does not step at an epoch's end, and would never reach the planned number
    run.intercept(run.trainer, "get_train_dataloader", partial(_plan, run))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="Training ends short of num_train_epochs when the accumulation steps do not divide an epoch.",
    symptom="No message is printed. The last logged epoch is below the one asked for.",
    remedy="Enough steps are planned for every batch of every epoch, as from 4.52. max_steps is left as you set it.",
    upstream="https://github.com/huggingface/transformers/compare/v4.51.3...v4.52.0",
    affects=({"transformers": Span("4.38.0", "4.52.0")},),
    bites_if=[["accumulation", "ended-short"]],
    hooks=runs.subscribe(_ID, _start),
    requires=("resume-position",),
    changes_numbers=True,
)
