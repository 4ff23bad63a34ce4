"""Up to 4.54 each evaluation prepares a new loader. The accelerator keeps them all, and so their workers live on."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runs import loaders
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "eval-workers-leak"


def _dataloader(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    loader = stock(trainer, *args, **kwargs)
    if trainer.args.dataloader_persistent_workers:
        with fail_safe(_ID):
            loaders.release(trainer, loader)
            messages.acted(_ID)
    return loader


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "get_eval_dataloader", _dataloader)
    patcher.wrap(trainer_module.Trainer, "get_test_dataloader", _dataloader)


FIX = Fix(
    id=_ID,
    severity="waste",
    summary="Every evaluation starts data workers that never end.",
    symptom='Processes and memory grow with each evaluation, until "OSError: [Errno 24] Too many open files".',
    errors=["Too many open files"],
    remedy="The workers of an evaluation end when the next one begins.",
    upstream=issue(28469),
    affects=({"transformers": Span("4.38.0", "4.55.0")},),
    bites_if=[["evaluated", "persistent-workers"]],
    hooks=(Hook("transformers.trainer", _patch),),
    only_if="dataloader_persistent_workers is on",
)
