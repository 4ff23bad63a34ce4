"""Under `compatfix run --record`: the run is followed, and leaves the user's folder and trackers alone."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import wrapt

from compatfix.comparing import diverting, trackers
from compatfix.comparing.progress import progress
from compatfix.core import order
from compatfix.core.declarations import SCRATCH
from compatfix.core.fix import Hook
from compatfix.core.patching import Patcher


def scratch() -> Path | None:
    """That folder, if this run is made only to be recorded."""
    return Path(os.environ[SCRATCH]) if os.environ.get(SCRATCH) else None


def environment(folder: str) -> dict[str, str]:
    """For the command."""
    return {SCRATCH: folder, "COMPATFIX_RECORD": "1", **trackers.environment(folder)}


def _nothing(*args: object, **kwargs: object) -> None:
    """In place of a method that starts trackers."""


def _arguments(stock: Callable[..., None], arguments: Any, /) -> None:
    folder = str(Path(os.environ[SCRATCH], "output"))
    os.makedirs(folder, exist_ok=True)  # scripts look for checkpoints in it
    vars(arguments).update(output_dir=folder, report_to="none", push_to_hub=False)
    if vars(arguments).get("logging_dir"):
        arguments.logging_dir = folder
    stock(arguments)


def _train(
    stock: Callable[..., Any], trainer: Any, /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """`True` stands for the last checkpoint in a folder that is now empty, so the run starts from its first step."""
    vars(trainer.args).update(output_dir=str(Path(os.environ[SCRATCH], "output")), save_strategy="no")
    handler = trainer.callback_handler
    handler.callbacks = [callback for callback in handler.callbacks if not _is_tracker(callback)]
    return stock(trainer, None if resume_from_checkpoint is True else resume_from_checkpoint, *args, **kwargs)


def _is_tracker(callback: object) -> bool:
    return any(parent.__module__.startswith("transformers.integrations") for parent in type(callback).__mro__)


def _patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "train", _train, takes=("resume_from_checkpoint",))


def _patch_arguments(patcher: Patcher, training_args: Any) -> None:
    """A script may write to `output_dir` before it makes a Trainer."""
    patcher.wrap(training_args.TrainingArguments, "__post_init__", _arguments)


def _patch_accelerate(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module.Accelerator, "init_trackers", _nothing)


def _optimizer_made(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    if not progress.has_optimizer:
        from compatfix.comparing import plain_loop

        progress.has_optimizer = True
        plain_loop.start()


def _patch_optimizer(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module.Optimizer, "__init__", _optimizer_made)


_HOOKS = (
    Hook("torch.optim.optimizer", _patch_optimizer),
    Hook("transformers.trainer", _patch_trainer),
    Hook("transformers.training_args", _patch_arguments),
    Hook("accelerate.accelerator", _patch_accelerate),
    *diverting.HOOKS,
    *trackers.HOOKS,
)


def guard() -> None:
    """As the recorded process starts. These patches belong to no fix, so no `revert()` or `exclude=` takes them off."""
    from compatfix.comparing.calls import following

    following.note_crashes()
    for hook in (*_HOOKS, *following.HOOKS):
        wrapt.register_post_import_hook(partial(hook.patch, Patcher(order.RECORDING)), hook.module)
