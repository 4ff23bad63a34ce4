"""Up to 4.51 Trainer plans `epochs * (batches // accumulation steps)` steps, and stops short of the epochs asked for.

It keeps that number in a local variable, and before 4.46 also its count of micro-batches. `core.presets` sets both.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from compatfix.core import guard, messages, presets
from compatfix.core.fix import Fix
from compatfix.core.state import process
from compatfix.core.versions import Span, loaded_in
from compatfix.training import runs
from compatfix.training.runs import train_loader

_ID = "rounded-steps"


def _preset(run: runs.Run, name: str, event: str, **result: int) -> None:
    """Trainer must have used the argument by the time of that callback event."""
    preset = presets.Preset(_ID, run.trainer.args, name, **result)

    def verified(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        preset.verify()
        return stock(*args, **kwargs)

    run.enter_context(preset)
    run.intercept(run.trainer.callback_handler, event, verified)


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
        or any(length is not None and length < steps for length in lengths)
        or any(_ends_before(one, released, steps) for one in inner)
    )


def _plan(made: train_loader.TrainLoader) -> None:
    run, trainer, batches = made.training, made.trainer, made.batches
    size, epochs = trainer.args.gradient_accumulation_steps, trainer.args.num_train_epochs
    if loaded_in("transformers", Span("4.46.0")) and "accumulation-window" not in process.applied:
        return  # then the release does not step at an epoch's end, and would never reach the planned number
    if trainer.args.max_steps > 0 or batches is None or batches % size == 0:
        return
    rolling = getattr(runs.state_of(trainer).scaler, "window", None)
    released = math.ceil(epochs * max(batches // size, 1))
    steps, rest = _steps(epochs, batches, size, rolling is not None)
    if steps <= released:
        return
    if not trainer._created_lr_scheduler and _ends_before(trainer.lr_scheduler, released, steps):
        guard.stand_aside(
            [_ID], f"the epochs take {steps} steps, and your scheduler was made for fewer. Give it that many"
        )
        return
    _preset(run, "num_train_epochs", "on_train_begin", __mul__=steps)
    was = f"Trainer planned {released} steps, too few for the {epochs:g} epochs that you asked for"
    messages.acted(_ID, was, f"it now takes {steps}")
    if rolling and rest:
        rolling.ends_early = lambda held: held == rest and trainer.state.global_step == steps - 1
        rolling.ended_early = partial(_preset, run, "gradient_accumulation_steps", "on_substep_end", __rmod__=0)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="Training ends short of num_train_epochs when the accumulation steps do not divide an epoch.",
    symptom="No message is printed. The last logged epoch is below the one asked for.",
    remedy="Enough steps are planned for every batch of every epoch, as from 4.52. max_steps is left as you set it.",
    upstream="https://github.com/huggingface/transformers/compare/v4.51.3...v4.52.0",
    affects=({"transformers": Span("4.38.0", "4.52.0")},),
    bites_if=[["accumulation", "ended-short"]],
    hooks=(runs.HOOK, *train_loader.OF_RUN.add(_plan, train_loader.HOOK)),
    requires=("resume-position",),
    changes_numbers=True,
)
