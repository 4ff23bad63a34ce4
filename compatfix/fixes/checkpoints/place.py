"""Has a resume go on from a given epoch and batch.

Trainer takes `global_step // steps_per_epoch` for the epoch, and `global_step % steps_per_epoch` times the
accumulation steps for the batches to skip, in local variables. For those two statements the step is an int that
answers with the place. A release that works the place out in another way sees a plain number.
"""

from __future__ import annotations

import json
import os
from contextvars import ContextVar
from typing import Any

from compatfix import runs
from compatfix.core.record import Hook
from compatfix.fixes.checkpoints import damage
from compatfix.runtime.patching import Patcher

_wanted: ContextVar[tuple[int, int] | None] = ContextVar("wanted", default=None)


class _Batches(int):
    def __mul__(self, accumulation_steps: int) -> int:
        return int(self)


class _Step(int):
    place: tuple[int, int]

    def __floordiv__(self, steps_per_epoch: int) -> int:
        return self.place[0]

    def __mod__(self, steps_per_epoch: int) -> int:
        return _Batches(self.place[1])


def step_at(step: int, place: tuple[int, int]) -> int:
    """The step, as a number that answers with this epoch and batch."""
    answering = _Step(step)
    answering.place = place
    return answering


def saved_state(run: runs.Run) -> dict[str, Any]:
    """The state of the checkpoint whose place in the data this run goes on from; empty if there is none."""
    file = os.path.join(run.resumed_from or "", damage.STATE)
    if not run.resumed_from or run.trainer.args.ignore_data_skip or not os.path.isfile(file):
        return {}
    with open(file, encoding="utf-8") as stream:
        state: dict[str, Any] = json.load(stream)
    return state if state.get("epoch") else {}


def go_on_from(run: runs.Run, epochs: int, batches: int) -> None:
    """Call it after Trainer has made its data loader, and before it reads the checkpoint's state."""
    trainer = run.trainer

    def on_train_begin(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        _wanted.set(None)
        for owner, name in ((trainer.state, "global_step"), (trainer, "_globalstep_last_logged")):
            setattr(owner, name, int(getattr(owner, name)))
        return stock(*args, **kwargs)

    _wanted.set((epochs, batches))
    run.callback(_wanted.set, None)
    run.intercept(trainer.callback_handler, "on_train_begin", on_train_begin)


def _load_from_json(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    state = stock(*args, **kwargs)
    if place := _wanted.get():
        state.global_step = step_at(state.global_step, place)
    return state


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.TrainerState, "load_from_json", _load_from_json)


HOOK = Hook("transformers.trainer", _patch)
