"""`torch.compile` wraps a module, which puts `_orig_mod` into the names of its tensors. Saved so, they fit no model
that is loaded afresh. While a model is saved or restored, its modules stand in for their compiled wrappers.
"""

from __future__ import annotations

import glob
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.fixes.guard import deciding
from compatfix.fixes.models import files
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher, Proxy, Shadow
from compatfix.runtime.protocols import Module, Trainer

_ID, _INNER = "compiled-names", "_orig_mod"
_trials: dict[str, Callable[[], bool]] = {}  # by package, whether its `save_pretrained` has the fault


def _inner(module: Any) -> Any:
    return getattr(module, "_modules", {}).get(_INNER, module)


@contextmanager
def _uncompiled(model: Module) -> Iterator[None]:
    """Take the wrappers out of the model's tree."""
    places = [
        (module._modules, name, child)
        for module in model.modules()
        for name, child in module._modules.items()
        if child is not None and _INNER in child._modules
    ]
    for children, name, child in places:
        children[name] = _inner(child)
    try:
        yield
    finally:
        for children, name, child in places:
            children[name] = child


def _renamed(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name.replace(f"{_INNER}.", ""): tensor for name, tensor in tensors.items()}


def _acted() -> None:
    messages.acted(_ID, "a compiled model was saved under names that do not load", "they are now the model's own")


def _writes_names_as_they_are(save: Any) -> bool:
    """Try transformers' `save_pretrained` on a tiny model, but not among ranks, where a save may be a collective."""
    torch, transformers = sys.modules["torch"], sys.modules["transformers"]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    while type(save) is Proxy:  # the other fixes need not hear of it
        save = save.__wrapped__
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:  # some releases raise on a compiled part
        model, part = transformers.PreTrainedModel(transformers.PretrainedConfig()), torch.nn.Module()
        part.weight = torch.nn.Parameter(torch.zeros(1, device="cpu"))
        model.part = torch.compile(part, backend="eager")
        save(model, folder)
        return list(files.names(folder) or ()) != ["part.weight"]
    return True


def _save_pretrained(has_fault: Callable[[], bool], stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    given = kwargs.get("state_dict")
    misnamed = any(_INNER in name for name in given or ())
    if not (misnamed or any(_INNER in module._modules for module in model.modules())) or not has_fault():
        return stock(model, *args, **kwargs)
    with _uncompiled(model):
        if misnamed or not given:
            _acted()
        if given and misnamed:
            kwargs["state_dict"] = _renamed(given)
        return stock(model, *args, **kwargs)


def _saves_itself(trainer: Trainer) -> bool:
    """Any other module is saved as a bare state dict, for its owner to load as they see fit."""
    return hasattr(_inner(trainer.model), "save_pretrained")


def _save(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    if _inner(trainer.model) is trainer.model or not _saves_itself(trainer):
        return stock(trainer, *args, **kwargs)
    with Shadow(trainer, "model", _inner(trainer.model)):
        if _trials.get("transformers", lambda: True)():
            _acted()
        return stock(trainer, *args, **kwargs)


def _has_own_names(folder: str) -> bool:
    """False for a checkpoint that was written without this fix, which fits the compiled model as it is."""
    names = files.names(folder)
    if names is None:
        return bool(glob.glob(os.path.join(glob.escape(folder), "*config.json")))
    return not any(_INNER in name for name in names)


@contextmanager
def _restoring(trainer: Trainer, folder: str) -> Iterator[Any]:
    """Gives the module that the folder's tensors are named for."""
    with ExitStack() as stack:
        with deciding(_ID):
            sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled  # they keep checkpoints of their own
            compiled = any(_INNER in module._modules for module in trainer.model.modules())
            if compiled and not sharded and _saves_itself(trainer) and _has_own_names(folder):
                stack.enter_context(Shadow(trainer, "model", _inner(trainer.model)))
                stack.enter_context(_uncompiled(trainer.model))
        yield trainer.model


def _resume(stock: Any, trainer: Trainer, /, resume_from_checkpoint: str, model: Any = None) -> Any:
    whole = trainer.model
    with _restoring(trainer, resume_from_checkpoint) as target:
        return stock(trainer, resume_from_checkpoint, *([] if model is None else [target if model is whole else model]))


def _best(stock: Any, trainer: Trainer, /) -> Any:
    with _restoring(trainer, trainer.state.best_model_checkpoint):
        return stock(trainer)


def _load_adapter(stock: Any, model: Module, tensors: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        if not any(_INNER in name for name in tensors):
            stack.enter_context(_uncompiled(model))
        return stock(model, tensors, *args, **kwargs)


def _patch_models(patcher: Patcher, modeling: Any) -> None:
    has_fault = cache(partial(_writes_names_as_they_are, modeling.PreTrainedModel.save_pretrained))
    patcher.set(_trials, "transformers", has_fault)
    patcher.wrap(
        modeling.PreTrainedModel, "save_pretrained", partial(_save_pretrained, has_fault), takes=("state_dict",)
    )


def _patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "_save", _save)
    patcher.wrap(trainer_module.Trainer, "_load_from_checkpoint", _resume, takes=("resume_from_checkpoint", "model"))
    patcher.wrap(trainer_module.Trainer, "_load_best_model", _best)


def _patch_peft(patcher: Patcher, peft_model: Any) -> None:
    patcher.wrap(peft_model.PeftModel, "save_pretrained", partial(_save_pretrained, lambda: True))
    patcher.wrap(peft_model, "set_peft_model_state_dict", _load_adapter)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A model that you compiled, whole or in parts, is saved under names that do not load.",
    symptom='The saved keys hold "_orig_mod", or the adapter is empty. The model that is loaded is untrained.',
    remedy="It is saved under its own names, and Trainer restores checkpoints of either kind.",
    upstream=source("transformers", "4.46.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["compiled-by-hand"]],
    hooks=(
        Hook("transformers.modeling_utils", _patch_models),
        Hook("transformers.trainer", _patch_trainer),
        Hook("peft.peft_model", _patch_peft),
    ),
    only_if="you call torch.compile on the model or its layers yourself",
)
