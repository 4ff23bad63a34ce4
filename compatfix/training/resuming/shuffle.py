"""Keeps `loader_state` in Trainer's file of random states, and replays it in the epoch that is resumed."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from compatfix.core.guard import fail_safe
from compatfix.core.protocols import Trainer
from compatfix.training import runs
from compatfix.training.resuming import SHUFFLE, loader_state, random_state
from compatfix.training.runs.trainer_loop import TrainerLoop


def save_rng_state(stock: Callable[..., None], trainer: Trainer, /, output_dir: str) -> None:
    """Wraps Trainer's. The file is complete before it is in the checkpoint, since the first rank waits for it there."""
    saved: loader_state.Saved = {}
    with fail_safe(SHUFFLE):
        loader = TrainerLoop(trainer).loader
        saved = {} if loader is None else loader_state.describe(loader)
    if not (saved.get("start") or saved.get("generators")):
        return stock(trainer, output_dir)
    with tempfile.TemporaryDirectory() as scratch:
        stock(trainer, scratch)
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        for file in Path(scratch).iterdir():
            random_state.add_loaders(file, saved, Path(output_dir, file.name))


def _saved_in(trainer: Trainer, checkpoint: str) -> loader_state.Saved:
    """The global random state becomes the checkpoint's only if the loader is in the middle of an epoch."""
    name = f"rng_state_{trainer.args.process_index}.pth" if trainer.args.world_size > 1 else "rng_state.pth"
    saved: loader_state.Saved = random_state.loaders_in(Path(checkpoint, name)) or {}
    if saved.get("start"):
        sys.modules["transformers.trainer"].Trainer._load_rng_state(trainer, checkpoint)
    return saved


def replay(run: runs.Run, checkpoint: str) -> None:
    """Give the run's loader its saved state when the first epoch begins."""
    trainer, is_first = run.trainer, True
    reads_on = False  # whether batches will have drawn from the checkpoint's state before Trainer loads it

    def on_epoch_begin(stock: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        nonlocal is_first, reads_on
        control, was_first, is_first = stock(*args, **kwargs), is_first, False
        with fail_safe(SHUFFLE):
            if was_first and (loader := TrainerLoop(trainer).loader) is not None:
                loader_state.resume(loader, saved := _saved_in(trainer, checkpoint), SHUFFLE)
                reads_on = bool(saved.get("ahead"))
        return control

    def load_rng_state(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with random_state.preserved() if reads_on else nullcontext():
            return stock(*args, **kwargs)

    run.intercept(trainer.callback_handler, "on_epoch_begin", on_epoch_begin)
    run.intercept(trainer, "_load_rng_state", load_rng_state)
