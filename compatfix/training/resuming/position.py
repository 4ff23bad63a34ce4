"""Makes Trainer go on from a given epoch and batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from compatfix.core import messages, presets
from compatfix.training import runs
from compatfix.training.resuming.plan import Position

_on_state_loaded: ContextVar[Callable[[object], None] | None] = ContextVar("on state loaded", default=None)


def load_from_json(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
    """Wraps TrainerState's."""
    state = stock(*args, **kwargs)
    if callback := _on_state_loaded.get():
        _on_state_loaded.set(None)
        callback(state)
    return state


def go_on_from(run: runs.Run, position: Position) -> None:
    """Call it after Trainer has made its data loader, and before it reads the checkpoint's state."""
    trainer, made = run.trainer, list[presets.Preset]()

    def init_training_state(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> tuple[int, int]:
        stock(*args, **kwargs)
        return position.epoch, position.batch

    def preset(state: object) -> None:
        # Trainer takes `step // steps_per_epoch` for the epoch, and skips `step % steps_per_epoch * accumulation`.
        batch = presets.number(position.batch, __mul__=position.batch)
        made.append(presets.Preset(position.fix_id, state, "global_step", __floordiv__=position.epoch, __mod__=batch))
        run.enter_context(made[0])

    def on_train_begin(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        for one in made:
            one.verify()
        return stock(*args, **kwargs)

    if hasattr(trainer, "_init_training_state"):  # from 5.3
        run.intercept(trainer, "_init_training_state", init_training_state)
    else:
        _on_state_loaded.set(preset)
        run.callback(_on_state_loaded.set, None)
        run.intercept(trainer.callback_handler, "on_train_begin", on_train_begin)


def plan_the_rest(run: runs.Run, extra_steps: int) -> None:
    """For a new batch size. Trainer's values begin with the epochs and the steps of one, and end with all."""

    def set_initial_training_values(stock: Callable[..., tuple[int, ...]], /, *args: Any, **kwargs: Any) -> object:
        values, max_steps = stock(*args, **kwargs), run.trainer.args.max_steps
        if max_steps > 0:
            return (math.ceil((max_steps - extra_steps) / values[1]), *values[1:])
        return (*values[:-1], values[-1] + extra_steps)

    run.intercept(run.trainer, "set_initial_training_values", set_initial_training_values)


def allow_an_empty_pass(run: runs.Run, step: int, fix_id: str) -> None:
    """A stream's checkpoint may be from the end of a pass. Trainer would stop there, or never load the random state."""
    trainer, first = run.trainer, True

    def on_epoch_end(stock: Callable[..., object], /, args: Any, state: Any, control: Any, **kwargs: Any) -> object:
        nonlocal first
        was_empty, first = first and state.global_step == step < state.max_steps, False
        if was_empty:
            if control.should_training_stop:
                messages.acted(fix_id)
            control.should_training_stop = False
            trainer._load_rng_state(run.resumed_from)
        callbacks_ran = was_empty and args.save_strategy == "epoch"  # that is what wrote the checkpoint
        return control if callbacks_ran else stock(args, state, control, **kwargs)

    def on_step_begin(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        nonlocal first
        first = False
        return stock(*args, **kwargs)

    run.intercept(trainer.callback_handler, "on_step_begin", on_step_begin)
    run.intercept(trainer.callback_handler, "on_epoch_end", on_epoch_end)
