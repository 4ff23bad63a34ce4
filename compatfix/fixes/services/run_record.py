"""Has Trainer and Accelerate leave the run's record in each checkpoint, and beside each saved model."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from compatfix import runs
from compatfix.core.record import SERVICE, Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.record import RECORD, capturing, diverting, writing
from compatfix.runs import accelerate_loop
from compatfix.runs.accelerate_loop import AccelerateLoop
from compatfix.runs.loop import Loop
from compatfix.runs.trainer_loop import TrainerLoop
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Accelerator, Trainer
from compatfix.runtime.state import process

_histories: WeakKeyDictionary[Any, writing.History] = WeakKeyDictionary()  # by trainer, or by accelerate's loop


def _trace(loop: Loop, history: writing.History) -> Callable[[], None]:
    """Trace the loop's first steps into its history. Gives the function that stops this."""
    from compatfix.record.tracing import Tracer

    if loop.accelerator.device.type == "xla":  # there each reading of a tensor would compile a graph
        return lambda: None

    def stepped(traced: dict[str, Any], done: bool) -> None:
        history.traced = traced
        if folder := capturing.scratch():
            writing.write_private(loop, history, folder)
            if done:
                capturing.end()

    if capturing.scratch():
        capturing.note_tracer()
    return Tracer(loop, stepped, with_values=bool(capturing.scratch())).stop


def _start_loop(loop: AccelerateLoop) -> None:
    if writing.is_wanted():
        _trace(loop, _history_of(loop))


def _start(run: runs.Run) -> None:
    trainer, loop = run.trainer, TrainerLoop(run.trainer)
    if process.facts.trial or not writing.is_wanted():
        return
    before = _histories.get(trainer)
    if run.resumed_from:
        earlier = writing.parts_in(Path(run.resumed_from))
    else:  # a second train() goes on from the first one's weights, unless the model is made anew
        earlier = before.parts(loop) if before and not trainer.model_init else []
        if earlier and earlier[-1]["first_step"] == earlier[-1]["last_step"] == 0:
            earlier.pop()  # it took no step, as when auto_find_batch_size tries again
    history = _histories[trainer] = writing.History(earlier, process.facts, bool(run.resumed_from))
    if capturing.scratch():
        earlier.clear()
    if not any("trace" in part for part in earlier):
        run.callback(_trace(loop, history))

    def on_train_begin(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        history.first_step = loop.step
        return stock(*args, **kwargs)

    def on_save(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # For a save_model of the user's own, and before other callbacks upload the checkpoint.
        if (checkpoint := Path(trainer.args.output_dir, f"checkpoint-{loop.step}")).is_dir():
            writing.write(loop, history, checkpoint)
        return stock(*args, **kwargs)

    for event in (on_train_begin, on_save):
        run.intercept(trainer.callback_handler, event.__name__, event)


def _save_model(
    stock: Callable[..., Any], trainer: Trainer, /, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    """The record comes first if the folder may be pushed to the Hub.

    Otherwise it comes last, and only into a folder: a `_save` of the user's own may make that itself, or write a file.
    """
    folder, history = output_dir or trainer.args.output_dir, _histories.get(trainer)
    wanted, first = writing.is_wanted() and folder, trainer.args.push_to_hub
    with process.within(history.facts) if history else nullcontext():  # what a fix does in saving is part of the run
        if wanted and first:
            writing.write(TrainerLoop(trainer), history, Path(folder))
        result = stock(trainer, output_dir, *args, **kwargs)
        if wanted and not first and os.path.isdir(folder):
            writing.write(TrainerLoop(trainer), history, Path(folder))
    return result


def _history_of(loop: AccelerateLoop) -> writing.History:
    return _histories.setdefault(loop, writing.History([], loop.facts, False))


def _write_for(accelerator: Accelerator, folder: Any) -> None:
    loop = accelerate_loop.of(accelerator)
    if loop and not process.running and writing.is_wanted() and folder and os.path.isdir(folder):
        writing.write(loop, _history_of(loop), Path(folder))


def _save_state(stock: Callable[..., Any], accelerator: Accelerator, /, *args: Any, **kwargs: Any) -> Any:
    folder = stock(accelerator, *args, **kwargs)
    _write_for(accelerator, folder)
    return folder


def _save_weights(stock: Callable[..., Any], accelerator: Accelerator, /, *args: Any, **kwargs: Any) -> Any:
    result = stock(accelerator, *args, **kwargs)
    _write_for(accelerator, args[1] if len(args) > 1 else kwargs.get("save_directory"))
    return result


def _load_state(stock: Callable[..., Any], accelerator: Accelerator, /, *args: Any, **kwargs: Any) -> Any:
    result, folder = stock(accelerator, *args, **kwargs), args[0] if args else kwargs.get("input_dir")
    if (loop := accelerate_loop.of(accelerator)) and not process.running:
        earlier = writing.parts_in(Path(folder)) if folder else [{"compatfix": None}]
        history = _history_of(loop)
        history.earlier, history.resumed = [] if capturing.scratch() else earlier, True
        last = earlier[-1].get("last_step")
        history.first_step = loop.step = last if isinstance(last, int) else 0
    return result


def _patch_accelerate(patcher: Patcher, module: ModuleType) -> None:
    patcher.wrap(module.Accelerator, "save_state", _save_state)
    patcher.wrap(module.Accelerator, "load_state", _load_state)
    patcher.wrap(module.Accelerator, "save_model", _save_weights, takes=("save_directory",))
    patcher.set(accelerate_loop.starters, RECORD, _start_loop)


def _patch(patcher: Patcher, trainer_module: ModuleType) -> None:
    patcher.wrap(trainer_module.Trainer, "save_model", _save_model, takes=("output_dir",))


FIX = Fix(
    id=RECORD,
    severity="waste",
    summary="What Trainer saves does not say which bugs were fixed in the run.",
    symptom="Later, nobody can tell whether a checkpoint was affected.",
    remedy="compatfix.json is written to each checkpoint and saved model. COMPATFIX_RECORD=0 turns it off.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["always"]],
    hooks=(
        accelerate_loop.HOOK,
        Hook(accelerate_loop.HOOK.module, _patch_accelerate),
        Hook("transformers.trainer", _patch),
        *runs.subscribe(RECORD, _start),
        # Again, outside the other fixes: when apply() installs them anew, they must not get the user's real folder.
        *(diverting.HOOKS if capturing.scratch() else ()),
    ),
    kind=SERVICE,
)
