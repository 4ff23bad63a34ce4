"""The wrappers on Trainer's own methods, which an override reaches through `super()`.

The rest of the mechanism is imported by the first run, so that importing Trainer does not pay for it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix import runs
from compatfix.errors import PatchError
from compatfix.runtime import functions
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module, Tensor, Trainer
from compatfix.runtime.state import process
from compatfix.scaling import SCALER, owners


def install(patcher: Patcher, trainer_module: ModuleType) -> None:
    """Wrap the methods of Trainer that the mechanism needs."""
    trainer_class = trainer_module.Trainer
    step, loss = (functions.innermost(getattr(trainer_class, name)) for name in ("training_step", "compute_loss"))
    if not functions.is_upstream(step):
        raise PatchError("other code has replaced Trainer.training_step")
    owners.install(patcher, trainer_class)
    patcher.wrap(trainer_class, "training_step", _training_step, takes=("model", "inputs"))
    if functions.is_upstream(loss):  # one that was put in its place is an override like any other
        patcher.wrap(trainer_class, "compute_loss", _compute_loss, takes=("model", "inputs", "return_outputs"))
    if hasattr(trainer_class, "get_batch_samples"):
        patcher.wrap(trainer_class, "prediction_step", _prediction_step)
        counter = "_get_num_items_in_batch"
        patcher.wrap(trainer_class, counter if hasattr(trainer_class, counter) else "get_batch_samples", _count)


def _training_step(stock: Callable[..., Tensor], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Tensor:
    step = getattr(process.kept.get((id(trainer), SCALER)), "upstream_step", None)
    return step(stock, args, kwargs) if step else stock(trainer, *args, **kwargs)


def _compute_loss(
    stock: Callable[..., Any], trainer: Trainer, /, model: Module, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    scaler = process.kept.get((id(trainer), SCALER))
    if scaler is None or not (scaler.observer.active or scaler.setting.engine.replicas > 1):
        return stock(trainer, model, inputs, *args, **kwargs)
    return scaler.upstream_loss(stock, model, inputs, *args, **kwargs)


def _prediction_step(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    from compatfix.scaling import evaluation

    return evaluation.prediction_step(stock, trainer, *args, **kwargs)


def _count(stock: Callable[..., Any], trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    result = stock(trainer, *args, **kwargs)
    if scaler := runs.kept_for(trainer, SCALER):
        scaler.stock_count = result[1] if isinstance(result, tuple) else result
    return result
