"""Has Trainer and Accelerate leave the run's record in each checkpoint, and beside each saved model."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from compatfix.comparing import RECORD, capturing, writing
from compatfix.comparing.progress import progress
from compatfix.core import gate
from compatfix.core.calls import Call
from compatfix.core.fix import SERVICE, TRAINING, Fix, source
from compatfix.core.protocols import Trainer
from compatfix.core.state import process
from compatfix.core.versions import Span
from compatfix.training import runs
from compatfix.training.runs import accelerate_loop
from compatfix.training.runs.accelerate_loop import AccelerateLoop
from compatfix.training.runs.loop import Loop
from compatfix.training.runs.trainer_loop import TrainerLoop

_histories: WeakKeyDictionary[Any, writing.History] = WeakKeyDictionary()  # by trainer, or by accelerate's loop


def _trace(loop: Loop, history: writing.History) -> Callable[[], None]:
    """Trace the loop's first steps into its history. Gives the function that stops this."""
    from compatfix.comparing.tracing import Tracer

    if loop.accelerator.device.type == "xla":  # there each reading of a tensor would compile a graph
        return lambda: None

    def stepped(traced: dict[str, Any], done: bool) -> None:
        history.traced = traced
        if (folder := capturing.scratch()) and not progress.is_done:
            writing.write_private(loop, history, folder)
            if done:
                progress.finish()

    progress.has_tracer = True
    return Tracer(loop, stepped, with_values=bool(capturing.scratch())).stop


def _start_loop(made: Call) -> None:
    if writing.is_wanted():
        _trace(made.result, _history_of(made.result))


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


def _saved(call: Call) -> None:
    """After `save_state`, which returns its folder, and `save_model`."""
    loop, folder = accelerate_loop.of(call.instance), call["save_directory"] or call.result
    if loop and not process.running and writing.is_wanted() and folder and os.path.isdir(folder):
        writing.write(loop, _history_of(loop), Path(folder))


def _loaded(call: Call) -> None:
    if (loop := accelerate_loop.of(call.instance)) and not process.running:
        earlier = writing.parts_in(Path(call["input_dir"])) if call["input_dir"] else [{"compatfix": None}]
        history = _history_of(loop)
        history.earlier, history.resumed = [] if capturing.scratch() else earlier, True
        last = earlier[-1].get("last_step")
        history.first_step = loop.step = last if isinstance(last, int) else 0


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
        *accelerate_loop.STARTS.add(_start_loop, accelerate_loop.HOOK),
        gate.after("accelerate.accelerator:Accelerator.save_state Accelerator.save_model", _saved, TRAINING),
        gate.after("accelerate.accelerator:Accelerator.load_state", _loaded, TRAINING),
        gate.around("transformers.trainer:Trainer.save_model", _save_model, takes=("output_dir",)),
        *runs.subscribe(_start),
    ),
    kind=SERVICE,
)
