"""Under a recording, experiment trackers are off, also those that the script starts with arguments of its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from compatfix.core import functions
from compatfix.core.declarations import SCRATCH
from compatfix.core.fix import Hook
from compatfix.core.patching import Patcher


def environment(folder: str) -> dict[str, str]:
    """The variables for a tracker that is started without arguments."""
    modes = {"WANDB_MODE": "disabled", "SWANLAB_MODE": "disabled", "NEPTUNE_MODE": "debug", "COMET_MODE": "DISABLED"}
    folders = dict.fromkeys(("WANDB_DIR", "TRACKIO_DIR", "TENSORBOARD_LOGGING_DIR", "COMET_OFFLINE_DIRECTORY"), folder)
    mlflow = {"MLFLOW_TRACKING_URI": _mlflow_store(folder), "MLFLOW_ALLOW_FILE_STORE": "true"}
    # Comet's automatic logging starts experiments, and imports other packages past the hooks below.
    return {**modes, **folders, **mlflow, "CLEARML_OFFLINE_MODE": "1", "COMET_DISABLE_AUTO_LOGGING": "1"}


def _mlflow_store(folder: str) -> str:
    """Plain files, since mlflow-skinny has no database."""
    return Path(folder, "mlruns").absolute().as_uri()


def _arguments(folder: str) -> dict[str, dict[str, dict[str, object]]]:
    """By module and function, the arguments that take the place of the script's."""
    store = _mlflow_store(folder)
    return {
        "wandb": {"init": {"mode": "disabled"}},
        "mlflow": {"set_tracking_uri": {"uri": store}},
        "mlflow.tracking.client": {"MlflowClient.__init__": {"tracking_uri": store}},
        "comet_ml": {"start": {"online": False}, "Experiment.__init__": {"disabled": True}},
    }


def _called_with(forced: dict[str, object], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    by_position = functions.parameters(stock)[: len(args)]
    given = [forced.get(name, value) for name, value in zip(by_position, args)]
    keywords = {name: value for name, value in forced.items() if name not in by_position}
    return stock(*given, *args[len(given) :], **{**kwargs, **keywords})


def _patch(patcher: Patcher, module: ModuleType) -> None:
    for path, forced in _arguments(os.environ[SCRATCH])[module.__name__].items():
        holder, _, name = path.rpartition(".")
        owner = getattr(module, holder, None) if holder else module
        if owner is not None and hasattr(owner, name):
            patcher.wrap(owner, name, partial(_called_with, forced))


HOOKS = tuple(Hook(module, _patch) for module in _arguments(os.sep))
