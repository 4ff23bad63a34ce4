"""Carries out a resume. The four steps below are in the order in which Trainer reaches them."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import compiled, messages
from compatfix.core.calls import Call
from compatfix.core.guard import fail_safe
from compatfix.core.patching import Patcher, Shadow
from compatfix.core.protocols import Trainer
from compatfix.core.state import process
from compatfix.training import resuming, runs
from compatfix.training.resuming import (
    BATCH_SIZE,
    CUT,
    STREAM,
    checkpoint,
    plan,
    position,
    setup,
    shuffle,
    weights,
)
from compatfix.training.resuming.plan import Choice, Plan, Position
from compatfix.training.runs import train_loader

_found: list[str] = []  # the very object that `get_last_checkpoint` last returned, which no user has typed


# 1. Which folder. A path that the user named is never changed.


def last_checkpoint(stock: Callable[..., str | None], /, folder: Any, *args: Any, **kwargs: Any) -> str | None:
    """Wraps `get_last_checkpoint`, whose caller may want weights alone. It passes over cut saves only."""
    last = stock(folder, *args, **kwargs)
    with fail_safe(CUT):
        cut: list[checkpoint.Checkpoint] = []
        for one in map(checkpoint.judge, checkpoint.newest_first(folder)):
            if one.verdict != checkpoint.CUT:
                last = _announce(Choice(one.path, tuple(cut))) if cut else last
                break
            cut.append(one)
        _found[:] = [last] if last else []
    return last


def _train(
    stock: Callable[..., Any], trainer: Trainer, /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    given, choice = resume_from_checkpoint, None
    if CUT in process.applied:
        with fail_safe(CUT):
            if given is True or any(given is one for one in _found):
                there = checkpoint.newest_first(trainer.args.output_dir if given is True else os.path.dirname(given))
                choice = plan.choose(map(checkpoint.judge, there), setup.schedule(trainer))
        if choice := plan.agree(choice, runs.from_all_ranks(trainer, choice)):
            given = _announce(choice)
    with runs.Run(trainer, ()) as run:
        run.keep(resume_plans={})
        return stock(trainer, given, *args, **kwargs)


def _announce(choice: Choice) -> str | None:
    if choice.passed_over:
        passed = " and ".join(f"{one.name}, as {one.reason}" for one in choice.passed_over)
        now = (
            f"taking {os.path.basename(choice.folder)}"
            if choice.folder
            else "it was the first checkpoint, so training starts from step 0"
        )
        messages.acted(CUT, f"skipping {passed}", now)
    return choice.folder


# 2. Which tensors go where. `load_best_model_at_end` takes this step too.


def _plan(trainer: Trainer, folder: str) -> Plan:
    """A run reads its checkpoint once."""
    plans = runs.state_of(trainer).resume_plans
    plans = {} if plans is None else plans
    if folder not in plans:
        plans[folder] = Plan(folder)
        with fail_safe(CUT):
            plans[folder] = plan.make(folder, checkpoint.contents(folder), setup.setup(trainer))
    decided: Plan = plans[folder]
    return decided


def _load_weights(call: Call, decided: Plan, method: str) -> None:
    trainer = call.instance
    if decided.uncompiles:
        if call["model"] is trainer.model:
            call["model"] = compiled.inner(trainer.model)
        call.enter(Shadow(trainer, "model", compiled.inner(trainer.model)))
        call.enter(compiled.without_wrappers(trainer.model))
    if decided.adapters:
        weights.load_adapters(call, trainer, dict(decided.adapters))
    elif decided.converts_weights:
        call.enter(weights.converting(trainer, decided.folder, method))


def _load_from_checkpoint(stock: Callable[..., None], trainer: Trainer, /, *args: Any, **kwargs: Any) -> None:
    call = Call(stock, (trainer, *args), kwargs)
    with call.cleanup:
        resuming.BEFORE_WEIGHTS.run(resuming.HOOK, call)
        decided = _plan(trainer, str(call["resume_from_checkpoint"]))
        _load_weights(call, decided, "_load_from_checkpoint")
        call.run()


def _load_best_model(stock: Callable[..., None], trainer: Trainer, /) -> None:
    call = Call(stock, (trainer,), {})
    with call.cleanup:
        _load_weights(call, _plan(trainer, str(trainer.state.best_model_checkpoint)), "_load_best_model")
        return stock(trainer)


# 3. The batch size, and then the epoch and batch.


def before_loader(made: train_loader.TrainLoader) -> None:
    if made.training.resumed_from:
        decided = _plan(made.trainer, str(made.training.resumed_from))
        if decided.batch_size and made.trainer._train_batch_size != decided.batch_size:
            made.trainer._train_batch_size = decided.batch_size
            messages.acted(BATCH_SIZE, "the resume would have kept the checkpoint's batch size", "it now uses yours")


def after_loader(made: train_loader.TrainLoader) -> None:
    run, trainer = made.training, made.trainer
    if not run.resumed_from:
        return
    decided = plan.with_position(_plan(trainer, str(run.resumed_from)), setup.setup(trainer), made.batches)
    process.facts.resume = str(decided)
    if decided.warning:
        messages.say_once(decided.warning)
    if decided.position and decided.progress:
        _go_on(run, decided.position, decided.progress.step)


def _go_on(run: runs.Run, place: Position, step: int) -> None:
    if place.fix_id == STREAM:
        position.allow_an_empty_pass(run, step, STREAM)
        if (place.epoch, place.batch) == (0, step * run.trainer.args.gradient_accumulation_steps):
            return
    position.go_on_from(run, place)
    messages.acted(place.fix_id)
    if place.extra_steps:
        position.plan_the_rest(run, place.extra_steps)
        was = "with another batch size, the resume would have repeated or skipped examples"
        messages.acted(BATCH_SIZE, was, "it now trains exactly the remaining ones")


# 4. The random state, once that epoch begins.


def start(run: runs.Run) -> None:
    if run.resumed_from and _plan(run.trainer, str(run.resumed_from)).replays_random_state:
        shuffle.replay(run, str(run.resumed_from))


def install(patcher: Patcher, trainer_module: ModuleType) -> None:
    cls, takes = trainer_module.Trainer, ("resume_from_checkpoint",)
    patcher.wrap(cls, "train", _train, takes=takes)
    patcher.wrap(cls, "_load_from_checkpoint", _load_from_checkpoint, takes=takes)
    patcher.wrap(cls, "_load_best_model", _load_best_model)
    patcher.wrap(trainer_module.TrainerState, "load_from_json", position.load_from_json)
