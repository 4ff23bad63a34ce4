"""The wrappers on upstream's classes. Each hands the call to the Scaler of the run in progress, if there is one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import functions, gate
from compatfix.core.patching import Patcher, Wrapper
from compatfix.core.protocols import Trainer
from compatfix.core.versions import loaded_in
from compatfix.errors import PatchError
from compatfix.training import runs
from compatfix.training.scaling import FLAG, IGNORES_FLAG, REASSIGNED

_EVALUATION = "compatfix.training.scaling.evaluation"


def install(patcher: Patcher, module: Any) -> None:
    """Patch Trainer's module, or one that holds a library's loss function."""
    if module.__name__ != "transformers.trainer":
        from compatfix.training.scaling import observer

        return observer.install(patcher, module)
    trainer = module.Trainer
    if not functions.is_upstream(functions.innermost(trainer.training_step)):
        raise PatchError("other code has replaced Trainer.training_step")
    _note_reassigning(patcher, trainer)
    patcher.wrap(trainer, "training_step", _handing_to("upstream_step"), takes=("model", "inputs"))
    if functions.is_upstream(functions.innermost(trainer.compute_loss)):  # one that was put in its place is an override
        patcher.wrap(trainer, "compute_loss", _handing_to("upstream_loss"), takes=("inputs", "return_outputs"))
    if hasattr(trainer, "get_batch_samples"):
        counter = "_get_num_items_in_batch" if hasattr(trainer, "_get_num_items_in_batch") else "get_batch_samples"
        patcher.wrap(trainer, counter, _handing_to("upstream_count"))
        patcher.wrap(trainer, "prediction_step", gate.lazy(f"{_EVALUATION}:prediction_step"))
        for name in ("evaluate", "predict"):
            patcher.wrap(trainer, name, gate.lazy(f"{_EVALUATION}:evaluate"))


def _handing_to(name: str) -> Wrapper:
    def wrapper(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(runs.state_of(trainer).scaler, name, None)
        return method(stock, *args, **kwargs) if method else stock(trainer, *args, **kwargs)

    return wrapper


def _note_reassigning(patcher: Patcher, trainer_class: type) -> None:
    """Notice when `model_accepts_loss_kwargs` is assigned a second time: the first is Trainer's guess."""

    def get(trainer: Trainer) -> Any:
        try:
            return vars(trainer)[FLAG]
        except KeyError:
            raise AttributeError(FLAG) from None

    def assign(trainer: Trainer, value: object) -> None:
        if FLAG in vars(trainer):
            vars(trainer)[REASSIGNED] = True
        vars(trainer)[FLAG] = value

    if loaded_in("transformers", IGNORES_FLAG):
        patcher.set(trainer_class, FLAG, property(get, assign, lambda trainer: vars(trainer).pop(FLAG)))
