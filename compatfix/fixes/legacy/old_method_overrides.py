"""Overrides of other Trainer methods whose signatures have changed."""

from __future__ import annotations

from typing import Any

from compatfix.core import messages
from compatfix.core.fix import OLD_CODE, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.legacy.overrides import Added, install
from compatfix.legacy.signatures import OTHERS
from compatfix.training import checkpoints


def _drop_metrics(save: checkpoints.CheckpointSave) -> None:
    if len(save.args) > 3 or "metrics" in save.kwargs:
        name = type(save.instance).__name__
        messages.say_once(f"{name} passes `metrics` to _save_checkpoint, which no longer takes it. Remove it.")
        save.args = save.args[:3]
        save.kwargs.pop("metrics", None)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    install(patcher, trainer_module.Trainer, tuple(Added(*row) for row in OTHERS))


FIX = Fix(
    id="old-method-overrides",
    severity="crash",
    summary="An override of log, _get_train_sampler or another Trainer method with an old signature raises a "
    "TypeError.",
    symptom='"log() takes 2 positional arguments but 3 were given" (from 4.47), "_get_train_sampler() takes 1 '
    'positional argument but 2 were given" (from 4.52), and the like for _maybe_log_save_evaluate, _save_checkpoint, '
    "get_batch_samples and create_optimizer.",
    errors=["log() takes 2 positional arguments", "_get_train_sampler() takes 1 positional argument"],
    remedy="The override is called with its old arguments. Trainer's own method still gets the new ones through "
    "super().",
    upstream="https://github.com/huggingface/trl/issues/2445",
    affects=({"transformers": Span("4.47.0")},),
    bites_if=[["old-code"]],
    hooks=(
        Hook("transformers.trainer", _patch),
        *checkpoints.BEFORE.add(_drop_metrics, checkpoints.HOOK),
    ),
    kind=OLD_CODE,
)
