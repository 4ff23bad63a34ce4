"""The wrappers on upstream's classes. Each hands the call to the Scaler of the run in progress, if there is one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import functions
from compatfix.core.patching import Patcher, Wrapper
from compatfix.core.protocols import Trainer
from compatfix.errors import PatchError
from compatfix.training import runs
from compatfix.training.scaling import evaluation, observer, owners


def install(patcher: Patcher, module: Any) -> None:
    """Patch Trainer's module, or one that holds a library's loss function."""
    if module.__name__ != "transformers.trainer":
        return observer.install(patcher, module)
    trainer = module.Trainer
    if not functions.is_upstream(functions.innermost(trainer.training_step)):
        raise PatchError("other code has replaced Trainer.training_step")
    owners.install(patcher, trainer)
    patcher.wrap(trainer, "training_step", _handing_to("upstream_step"), takes=("model", "inputs"))
    if functions.is_upstream(functions.innermost(trainer.compute_loss)):  # one that was put in its place is an override
        patcher.wrap(trainer, "compute_loss", _handing_to("upstream_loss"), takes=("inputs", "return_outputs"))
    if hasattr(trainer, "get_batch_samples"):
        counter = "_get_num_items_in_batch" if hasattr(trainer, "_get_num_items_in_batch") else "get_batch_samples"
        patcher.wrap(trainer, counter, _handing_to("upstream_count"))
        patcher.wrap(trainer, "prediction_step", evaluation.prediction_step)
        for name in ("evaluate", "predict"):
            patcher.wrap(trainer, name, evaluation.evaluate)


def _handing_to(name: str) -> Wrapper:
    def wrapper(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(runs.state_of(trainer).scaler, name, None)
        return method(stock, *args, **kwargs) if method else stock(trainer, *args, **kwargs)

    return wrapper
