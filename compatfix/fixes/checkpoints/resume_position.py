"""Up to 4.51 a resume works out its place as if every epoch had a whole number of accumulation windows."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.fixes.checkpoints import place
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher

_ID = "resume-position"

# The trainer's arguments and the length of its data loader, between making the loader and the start of training.
_starting: ContextVar[tuple[Any, int] | None] = ContextVar("starting", default=None)


def _load_from_json(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    state, starting = stock(*args, **kwargs), _starting.get()
    if starting is None or not state.epoch:
        return state
    arguments, length = starting
    steps = arguments.gradient_accumulation_steps
    if length % steps == 0 or length < steps or arguments.ignore_data_skip:
        return state
    # Windows either span epochs or end with them. The recorded epoch says which, and that the data is the same.
    epochs, windows = divmod(state.global_step, length // steps + 1)
    finished = [round(state.epoch) * length] * (state.global_step == state.max_steps)  # perhaps on a short window
    for seen in (state.global_step * steps, epochs * length + windows * steps, *finished):
        if abs(seen - state.epoch * length) < 1e-3:
            state.global_step = place.step_at(state.global_step, divmod(seen, length))
            messages.acted(_ID)
            return state
    messages.say_once(
        f"the checkpoint's step {state.global_step} and epoch {state.epoch:.3f} do not fit an epoch of {length} "
        f"batches with {steps} accumulation steps, so the resume may not land on the batch where training stopped."
    )
    return state


def _start(run: runs.Run) -> None:
    from transformers.trainer_utils import has_length

    trainer = run.trainer

    def get_train_dataloader(stock: Any) -> Any:
        loader = stock()
        _starting.set((trainer.args, len(loader)) if has_length(loader) else None)
        return loader

    def on_train_begin(stock: Any, *args: Any, **kwargs: Any) -> Any:
        _starting.set(None)
        trainer.state.global_step = trainer._globalstep_last_logged = int(trainer.state.global_step)
        return stock(*args, **kwargs)

    run.callback(_starting.set, None)
    run.intercept(trainer, "get_train_dataloader", get_train_dataloader)
    run.intercept(trainer.callback_handler, "on_train_begin", on_train_begin)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.TrainerState, "load_from_json", _load_from_json)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A resume lands on the wrong batch when the accumulation steps do not divide an epoch.",
    symptom="No message is printed. Batches are skipped or repeated, and the run ends with other weights than an "
    "unbroken one.",
    remedy="The run goes on from the batch that the checkpoint recorded, or warns if the data no longer fits it.",
    upstream=issue(37923),
    affects=({"transformers": Span("4.38.0", "4.52.0")},),
    bites_if=[["resumed", "uneven-epochs"]],
    hooks=(Hook("transformers.trainer", _patch), *runs.subscribe(_ID, _start)),
    changes_numbers=True,
    only_if="you resume a run whose epochs are not a whole number of accumulation windows",
)
