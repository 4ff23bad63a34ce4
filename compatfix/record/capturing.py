"""Under `compatfix run --record`: the run ends with its trace, and leaves the user's folder and trackers alone."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compatfix.runtime.patching import Patcher

SCRATCH = "COMPATFIX_SCRATCH"  # the variable that names a folder of the command's own, where the record goes too


def scratch() -> Path | None:
    """That folder, if this run is made only to be recorded."""
    return Path(os.environ[SCRATCH]) if os.environ.get(SCRATCH) else None


def environment(folder: str) -> dict[str, str]:
    """For the command. These turn off the trackers that a script starts by itself."""
    trackers = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "debug", "COMET_MODE": "DISABLED"}
    folders = dict.fromkeys(("WANDB_DIR", "TRACKIO_DIR", "TENSORBOARD_LOGGING_DIR"), folder)
    mlflow = {"MLFLOW_TRACKING_URI": f"sqlite:///{Path(folder, 'mlflow.db').as_posix()}"}
    return {SCRATCH: folder, "COMPATFIX_RECORD": "1", "CLEARML_OFFLINE_MODE": "1", **trackers, **folders, **mlflow}


def _arguments(stock: Callable[..., None], arguments: Any, /) -> None:
    folder = str(Path(os.environ[SCRATCH], "output"))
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
    handler.callbacks = [one for one in handler.callbacks if not _is_tracker(one)]
    return stock(trainer, None if resume_from_checkpoint is True else resume_from_checkpoint, *args, **kwargs)


def _is_tracker(callback: object) -> bool:
    return any(parent.__module__.startswith("transformers.integrations") for parent in type(callback).__mro__)


def patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    """Send all that Trainer writes to the scratch folder."""
    patcher.wrap(trainer_module.Trainer, "train", _train, takes=("resume_from_checkpoint",))


def patch_arguments(patcher: Patcher, training_args: Any) -> None:
    """A script may write to `output_dir` before it makes a Trainer."""
    if scratch():
        patcher.wrap(training_args.TrainingArguments, "__post_init__", _arguments)


def patch_accelerate(patcher: Patcher, module: Any) -> None:
    """A loop that is written by hand starts no tracker, and saves no state."""
    for name in ("init_trackers", "save_state", "save_model"):
        patcher.wrap(module.Accelerator, name, lambda *args, **kwargs: None)
