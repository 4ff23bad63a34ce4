"""Overrides of other Trainer methods whose signatures have changed."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import OLD_CODE, Fix, Hook
from compatfix.core.versions import Span
from compatfix.legacy.overrides import Added, install
from compatfix.legacy.signatures import OTHERS
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher


def _save_checkpoint(stock: Any, trainer: Any, /, model: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
    if args or "metrics" in kwargs:
        messages.say_once(f"{type(trainer).__name__} passes `metrics` to _save_checkpoint(model, trial); leave it out.")
        kwargs.pop("metrics", None)
    return stock(trainer, model, trial, **kwargs)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    table = tuple(Added(*row) for row in OTHERS)
    trainer_class = trainer_module.Trainer
    install(patcher, trainer_class, table)
    if list(functions.signature(trainer_class._save_checkpoint).parameters) == ["self", "model", "trial"]:
        patcher.wrap(trainer_class, "_save_checkpoint", _save_checkpoint)


FIX = Fix(
    id="old-method-overrides",
    severity="crash",
    summary="An override of log, _get_train_sampler or another Trainer method with an earlier signature raises.",
    symptom='"log() takes 2 positional arguments but 3 were given" (from 4.47), "_get_train_sampler() takes 1 '
    'positional argument but 2 were given" (from 4.52), and the like for _maybe_log_save_evaluate, _save_checkpoint, '
    "get_batch_samples and create_optimizer.",
    errors=["log() takes 2 positional arguments", "_get_train_sampler() takes 1 positional argument"],
    remedy="The override is called as before. Upstream's method still gets the new argument through super().",
    upstream="https://github.com/huggingface/trl/issues/2445",
    affects=({"transformers": Span("4.47.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.trainer", _patch),),
    kind=OLD_CODE,
)
