"""Trainer writes a checkpoint in place, and takes the folder with the highest step for the last, whatever it holds.

trainer_state.json comes last, so it marks a whole checkpoint: if no earlier one lies there, and all ranks have written.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from compatfix import runs
from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.fixes.checkpoints import damage
from compatfix.fixes.guard import deciding
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "resume-cut-checkpoint"
_PATIENCE = 5  # seconds, once: another node may write to a disk of its own
_found: set[str] = set()  # what `get_last_checkpoint` gave where the last folder was no whole checkpoint


def _newest(folder: Any, to_resume: bool) -> str | None:
    """The newest whole checkpoint. A model that was saved alone is whole, but no run can go on from it."""
    cut: list[str] = []
    for checkpoint in damage.newest_first(folder):
        if not (found := damage.of(checkpoint)) or (not to_resume and damage.is_model_alone(checkpoint)):
            if cut:
                messages.acted(
                    _ID, f"passing over {' and '.join(cut)}", f"the last whole one is {Path(checkpoint).name}"
                )
            return checkpoint
        cut.append(f"{Path(checkpoint).name}, as {found}")
    return None


def _last_checkpoint(stock: Any, /, folder: Any, *args: Any, **kwargs: Any) -> Any:
    last = stock(folder, *args, **kwargs)
    with deciding(_ID):
        if last and damage.of(last):
            last = _newest(folder, to_resume=False) or last
            _found.add(os.path.realpath(last))
    return last


def _resumable(trainer: Trainer, given: Any) -> Any:
    """For a run that asked for the last checkpoint, itself or through `get_last_checkpoint`."""
    if given is True:
        folder = trainer.args.output_dir
        there = damage.newest_first(folder) if os.path.isdir(folder) else []
        return (there and damage.of(there[0]) and _newest(folder, to_resume=True)) or given
    if os.path.realpath(given) in _found and damage.is_model_alone(given):
        return _newest(Path(given).parent, to_resume=True) or given
    return given


def _is_first(trainer: Trainer, step: int) -> bool:
    args = trainer.args
    if args.save_strategy == "epoch" and isinstance(trainer.train_dataset, Sized):
        rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        return bool(step <= math.ceil(len(trainer.train_dataset) / rows))
    return bool(args.save_strategy == "steps" and step == args.save_steps)


def _chosen(trainer: Trainer, given: Any) -> Any:
    """None where the run was killed in its first save, so that only its start is left to go on from."""
    args = trainer.args
    there = damage.newest_first(args.output_dir) if os.path.isdir(args.output_dir) else []
    if len(there) != 1 or not (given is True or os.path.realpath(given) == os.path.realpath(there[0])):
        return given
    if not _is_first(trainer, damage.step_of(there[0]) or 0) or not (found := damage.of(there[0])):
        return given
    messages.acted(_ID, f"passing over {Path(there[0]).name}, as {found}", "it was the first, so training starts anew")
    return None


def _agreed(trainer: Trainer, given: Any) -> Any:
    """Each node has checkpoints of its own, and the kill may have cut only one node's."""
    from accelerate.utils import gather_object
    from transformers.trainer_utils import get_last_checkpoint

    own = get_last_checkpoint(trainer.args.output_dir) if given is True else given
    steps = gather_object([damage.step_of(str(own)) if own else 0])
    if None in steps or len(set(steps)) == 1:
        return given
    return os.path.join(trainer.args.output_dir, f"checkpoint-{min(steps)}") if min(steps) else None


def _train(stock: Any, trainer: Trainer, /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
    if resume_from_checkpoint:
        with deciding(_ID):
            resume_from_checkpoint = _chosen(trainer, _resumable(trainer, resume_from_checkpoint))
        if trainer.args.save_on_each_node and trainer.args.world_size > 1:
            resume_from_checkpoint = _agreed(trainer, resume_from_checkpoint)
    return stock(trainer, resume_from_checkpoint, *args, **kwargs)


def _start(run: runs.Run) -> None:
    trainer = run.trainer
    if not trainer.args.should_save:
        return
    own_steps = {damage.step_of(str(run.resumed_from))}
    others = [f"rng_state_{rank}.pth" for rank in range(trainer.args.world_size) if trainer.args.world_size > 1]

    def save_model(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        step = trainer.state.global_step
        if args and kwargs.get("_internal_call") and damage.step_of(str(args[0])) == step and step not in own_steps:
            own_steps.add(step)
            with suppress(OSError):
                os.remove(os.path.join(args[0], damage.STATE))
        return stock(*args, **kwargs)

    def save_rng_state(stock: Any, /, output_dir: str) -> None:
        stock(output_dir)
        deadline = time.monotonic() + _PATIENCE
        with deciding(_ID):
            while late := [name for name in others if not damage.is_closed(Path(output_dir, name))]:
                if time.monotonic() > deadline:
                    others[:] = [name for name in others if name not in late]
                time.sleep(0.002)

    run.intercept(trainer, "save_model", save_model)
    if others:
        run.intercept(trainer, "_save_rng_state", save_rng_state)


def _patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "train", _train, takes=("resume_from_checkpoint",))


def _patch_search(patcher: Patcher, trainer_utils: Any) -> None:
    patcher.wrap_everywhere(trainer_utils, "get_last_checkpoint", _last_checkpoint, ("transformers",))


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="After a kill during a save, resume_from_checkpoint=True fails on the half-written folder.",
    symptom="\"Can't find a valid checkpoint at\", or an error about trainer_state.json, optimizer.pt or the weights' "
    "header, at every new start.",
    errors=["Can't find a valid checkpoint at"],
    remedy="The run, and get_last_checkpoint, take the newest whole checkpoint and say which they passed over.",
    upstream=source("transformers", "5.27.1", "trainer_utils.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed", "cut-checkpoint"]],
    hooks=(
        Hook("transformers.trainer_utils", _patch_search),
        Hook("transformers.trainer", _patch_trainer),
        *runs.subscribe(_ID, _start),
    ),
    only_if="the job is killed, or the disk fills, while a checkpoint is written",
)
