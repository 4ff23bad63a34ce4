"""PEFT saves the adapter "default" in the checkpoint itself, and each other in a folder of its name. Trainer reads only
one of the two kinds, and leaves one adapter active. What it has not loaded is loaded after it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span, loaded_in
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher, intercept
from compatfix.runtime.protocols import Trainer

_ID = "resume-adapters"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def _folders(trainer: Trainer, checkpoint: str) -> dict[str, str]:
    """Where each of the model's adapters was saved. Empty for "default" alone, and for what has other loaders."""
    from transformers.trainer import _is_peft_model

    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or not _is_peft_model(trainer.model):
        return {}
    root = Path(checkpoint)
    saved = {file.parent.name: str(file.parent) for name in _WEIGHTS for file in root.glob(f"*/{name}")}
    if saved and any((root / name).is_file() for name in _WEIGHTS):
        saved["default"] = checkpoint
    return {name: folder for name, folder in saved.items() if name in trainer.model.peft_config}


def _load_all(model: Any, folders: dict[str, str], load: Callable[[], Any]) -> None:
    active, loaded = list(model.active_adapters), set()
    trained = [weight for weight in model.parameters() if weight.requires_grad]

    def load_adapter(stock: Any, /, model_id: str, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        loaded.add(adapter_name)
        own = folders.get(adapter_name, model_id)
        if os.path.normpath(own) != os.path.normpath(model_id):
            messages.acted(_ID, f"the adapter {adapter_name!r} would have got another's weights", "it has its own")
        return stock(own, adapter_name, *args, **kwargs)

    with intercept(model, "load_adapter", load_adapter):
        load()
    for name in sorted(folders.keys() - loaded):
        model.load_adapter(folders[name], name, is_trainable=model.training)
        if name in active or any(f".{name}." in key and one.requires_grad for key, one in model.named_parameters()):
            messages.acted(_ID, f"Trainer did not load the adapter {name!r}", "it is loaded now")
    if list(model.active_adapters) != active:
        model.base_model.set_adapter(active)
        messages.acted(_ID)
    for weight in trained:
        weight.requires_grad_(True)


def _resuming(stock: Any, trainer: Trainer, /, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> Any:
    checkpoint = resume_from_checkpoint
    if not (folders := _folders(trainer, str(checkpoint))):
        return stock(trainer, checkpoint, *args, **kwargs)
    if loaded_in("transformers", Span(fixed="4.41.0")):  # it refuses a checkpoint that holds only folders
        checkpoint = folders.get(trainer.model.active_adapters[0], checkpoint)
    return _load_all(trainer.model, folders, partial(stock, trainer, checkpoint, *args, **kwargs))


def _loading_the_best(stock: Any, trainer: Trainer, /) -> Any:
    folders = _folders(trainer, str(trainer.state.best_model_checkpoint))
    return _load_all(trainer.model, folders, partial(stock, trainer)) if folders else stock(trainer)


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "_load_from_checkpoint", _resuming, takes=("resume_from_checkpoint",))
    patcher.wrap(trainer_module.Trainer, "_load_best_model", _loading_the_best)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="resume_from_checkpoint and load_best_model_at_end leave out an adapter, or give it another's weights.",
    symptom='At most "Could not locate the best model". The adapter has its first or its last weights.',
    remedy="Each adapter is loaded from its own folder, and those that were active and trained stay so.",
    upstream=issue(30478),
    affects=({"transformers": Span("4.38.0"), "peft": Span()},),
    bites_if=[["resumed", "named-adapters"], ["best-model-loaded", "named-adapters"]],
    hooks=(Hook("transformers.trainer", _patch),),
    changes_numbers=True,
    only_if='the model has several adapters, or one that is not named "default"',
)
