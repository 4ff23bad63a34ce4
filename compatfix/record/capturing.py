"""Under `compatfix run --record`: the run ends with its trace, and leaves the user's folder and trackers alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from compatfix.runtime.patching import Patcher

SCRATCH = "COMPATFIX_SCRATCH"  # the variable that names a folder of the command's own, where the record goes too
traced: list[object] = []  # the loops that have a tracer


def scratch() -> Path | None:
    """That folder, if this run is made only to be recorded."""
    return Path(os.environ[SCRATCH]) if os.environ.get(SCRATCH) else None


def environment(folder: str) -> dict[str, str]:
    """For the command. These turn off the trackers that a script starts by itself."""
    trackers = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "debug", "COMET_MODE": "DISABLED"}
    folders = dict.fromkeys(("WANDB_DIR", "TRACKIO_DIR", "TENSORBOARD_LOGGING_DIR"), folder)
    mlflow = {"MLFLOW_TRACKING_URI": f"sqlite:///{Path(folder, 'mlflow.db').as_posix()}"}
    return {SCRATCH: folder, "COMPATFIX_RECORD": "1", "CLEARML_OFFLINE_MODE": "1", **trackers, **folders, **mlflow}


def end() -> NoReturn:
    """At once. SystemExit would run the script's `finally`, which often saves over the model of a real run."""
    import multiprocessing

    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    for child in multiprocessing.active_children():
        child.terminate()
    os._exit(0)


def _stepped(*_: object) -> None:
    """A loop that cannot be traced would train to its end, and save."""
    if not traced:
        end()


def _nothing(*args: object, **kwargs: object) -> None:
    """In place of a method that saves or uploads."""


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
    handler.callbacks = [one for one in handler.callbacks if not _is_tracker(one)]
    try:
        return stock(trainer, None if resume_from_checkpoint is True else resume_from_checkpoint, *args, **kwargs)
    finally:  # it crashed, or took no step
        vars(trainer.model).update(save_pretrained=_nothing, push_to_hub=_nothing)


def _is_tracker(callback: object) -> bool:
    return any(parent.__module__.startswith("transformers.integrations") for parent in type(callback).__mro__)


def patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    """Trainer saves no model, and writes all else to the scratch folder."""
    for name in ("save_model", "push_to_hub"):
        patcher.wrap(trainer_module.Trainer, name, _nothing)
    patcher.wrap(trainer_module.Trainer, "train", _train, takes=("resume_from_checkpoint",))


def patch_arguments(patcher: Patcher, training_args: Any) -> None:
    """A script may write to `output_dir` before it makes a Trainer."""
    if scratch():
        patcher.wrap(training_args.TrainingArguments, "__post_init__", _arguments)


def patch_accelerate(patcher: Patcher, module: Any) -> None:
    """A loop that is written by hand starts no tracker, and saves no state."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_stepped)
    for name in ("init_trackers", "save_state", "save_model"):
        patcher.wrap(module.Accelerator, name, _nothing)
