"""`torch.compile` wraps a module, which puts `_orig_mod` into the names of its tensors. Saved so, they fit no model
that is loaded afresh. While a model is saved or restored, its modules stand in for their compiled wrappers.

transformers' `save_pretrained` is tried once on a tiny model, and a release that passes is left alone. For PEFT's,
and on several ranks, the bug is assumed.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import cache, partial
from typing import Any

from compatfix import saving
from compatfix.core.record import Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.formats import weight_files
from compatfix.resuming import applying
from compatfix.runtime import compiled, messages
from compatfix.runtime.compiled import INNER
from compatfix.runtime.patching import Patcher, Proxy, Shadow
from compatfix.runtime.protocols import Module, Trainer

_ID = "compiled-names"
_trials: dict[str, Callable[[], bool]] = {}  # by package, whether its `save_pretrained` has the bug


def _renamed(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name.replace(f"{INNER}.", ""): tensor for name, tensor in tensors.items()}


def _acted() -> None:
    messages.acted(
        _ID,
        "a compiled model would have been saved under keys that do not load",
        "it now has the keys of the uncompiled model",
    )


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
        return list(weight_files.names(folder) or ()) != ["part.weight"]
    return True


def _uncompile(save: saving.Save) -> None:
    given = save.kwargs.get("state_dict")
    misnamed = any(INNER in name for name in given or ())
    if (misnamed or compiled.has_wrappers(save.saved)) and (save.kind is saving.ADAPTER or _trials["transformers"]()):
        save.enter(compiled.without_wrappers(save.saved))
        if misnamed or not given:
            _acted()
        if given and misnamed:
            save.kwargs["state_dict"] = _renamed(given)


def _save(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
    """A module without `save_pretrained` is saved as a bare state dict, for its owner to load as they see fit."""
    inner = compiled.inner(trainer.model)
    if inner is trainer.model or not hasattr(inner, "save_pretrained"):
        return stock(trainer, *args, **kwargs)
    with Shadow(trainer, "model", inner):
        if _trials["transformers"]():
            _acted()
        return stock(trainer, *args, **kwargs)


def _load_adapter(
    stock: Any, /, model: Module, peft_model_state_dict: dict[str, Any], *args: Any, **kwargs: Any
) -> Any:
    is_wrapped = any(INNER in name for name in peft_model_state_dict)
    with nullcontext() if is_wrapped else compiled.without_wrappers(model):
        return stock(model, peft_model_state_dict, *args, **kwargs)


def _patch_models(patcher: Patcher, modeling: Any) -> None:
    save = modeling.PreTrainedModel.save_pretrained
    patcher.set(_trials, "transformers", cache(partial(_writes_names_as_they_are, save)))


def _patch_trainer(patcher: Patcher, trainer_module: Any) -> None:
    patcher.wrap(trainer_module.Trainer, "_save", _save)


def _patch_peft(patcher: Patcher, peft_model: Any) -> None:
    patcher.wrap(peft_model, "set_peft_model_state_dict", _load_adapter)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A model that you compiled, whole or in parts, is saved under keys that do not load.",
    symptom='The saved keys hold "_orig_mod", or the adapter is empty. The model that is loaded is untrained.',
    remedy="It is saved with the keys of the uncompiled model, and Trainer restores checkpoints with either kind of "
    "keys.",
    upstream=source("transformers", "4.46.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["compiled-by-hand"]],
    hooks=(
        Hook("transformers.modeling_utils", _patch_models),
        Hook("transformers.trainer", _patch_trainer),
        Hook("peft.peft_model", _patch_peft),
        *saving.BEFORE.add(_ID, _uncompile, saving.MODEL, saving.ADAPTER),
        *applying.HOOKS,
    ),
    only_if="you call torch.compile on the model or its layers yourself",
)
