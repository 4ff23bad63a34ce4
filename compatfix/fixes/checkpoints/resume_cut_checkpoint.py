"""Trainer writes a checkpoint in place, and takes the folder with the highest step for the last, whatever it holds.

Here each save leaves proof of how far it came, which `resuming.checkpoint` reads: the folder is marked as incomplete
until trainer_state.json is written, and that waits for every rank's files.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from compatfix.core import gate
from compatfix.core.fix import TRAINING, Fix, source
from compatfix.core.patching import intercept
from compatfix.core.versions import Span, loaded_in
from compatfix.files.formats import weight_files
from compatfix.training import checkpoints, resuming, runs
from compatfix.training.resuming import checkpoint
from compatfix.training.resuming.weights import own_method

_PATIENCE = 5  # seconds, once: another node may write to a disk of its own


class _Saves:
    """One run's checkpoints, on a rank that saves them."""

    def __init__(self, run: runs.Run) -> None:
        self.trainer, ranks = run.trainer, run.trainer.args.world_size
        self.own_steps = {checkpoint.step_of(str(run.resumed_from))}  # saved again, these hold the same weights
        self.awaited = [f"rng_state_{rank}.pth" for rank in range(ranks) if ranks > 1]

    def begin(self, folder: Path) -> None:
        """Mark the folder, and take another run's state out of it. A `_save` of the user's own may make it itself."""
        if self.trainer.state.global_step in self.own_steps:
            return
        self.own_steps.add(self.trainer.state.global_step)
        renamed_later = loaded_in("transformers", Span(fixed="4.39.0")) and not any(folder.glob("*"))
        if folder.is_dir() or not (renamed_later or own_method(self.trainer)):
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                (folder / checkpoint.INCOMPLETE).touch()
                (folder / checkpoint.STATE).unlink(missing_ok=True)

    def save_state(self, stock: Callable[..., None], /, json_path: str) -> None:
        """Wraps TrainerState's `save_to_json`, which is to come after every rank's files."""
        folder, deadline = Path(json_path).parent, time.monotonic() + _PATIENCE
        while not self.trainer.args.save_only_model and time.monotonic() < deadline:
            if all(weight_files.is_complete(folder / name) for name in self.awaited):
                break
            time.sleep(0.002)
        if not self.trainer.args.save_only_model:
            self.awaited = [name for name in self.awaited if weight_files.is_complete(folder / name)]
        stock(json_path)
        with suppress(OSError):  # some bucket mounts delete nothing. A folder with its state is whole all the same
            (folder / checkpoint.INCOMPLETE).unlink()


def _start(run: runs.Run) -> None:
    if run.trainer.args.should_save:
        run.keep(saves=_Saves(run))


def _mark(save: checkpoints.CheckpointSave) -> None:
    if saves := runs.state_of(save.instance).saves:
        saves.begin(save.folder)
        save.enter(intercept(save.instance.state, "save_to_json", saves.save_state, resuming.CUT))


_SEARCH, _FOUND = (
    "transformers.trainer_utils:get_last_checkpoint",
    "compatfix.training.resuming.applying:last_checkpoint",
)


FIX = Fix(
    id=resuming.CUT,
    severity="crash",
    summary="After a kill during a save, resume_from_checkpoint=True fails on the half-written folder.",
    symptom="\"Can't find a valid checkpoint at\", or an error about trainer_state.json, optimizer.pt or the weights' "
    "header, at every new start.",
    errors=["Can't find a valid checkpoint at"],
    remedy="The run, and get_last_checkpoint, take the newest complete checkpoint and name the interrupted saves that "
    "they skipped. A path that you name is never changed.",
    upstream=source("transformers", "5.27.1", "trainer_utils.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed", "cut-checkpoint"]],
    hooks=(
        gate.around(_SEARCH, _FOUND, when=(_SEARCH, *TRAINING), imported_in=("transformers",)),
        *resuming.HOOKS,
        *runs.subscribe(_start),
        *checkpoints.BEFORE.add(_mark, checkpoints.HOOK),
    ),
    only_if="the job is killed, or the disk fills, while a checkpoint is written",
)
