"""`torch.compile` wraps a module, which puts `_orig_mod` into the names of its tensors. Saved so, they fit no model
that is loaded afresh. While a model is saved or restored, its modules stand in for their compiled wrappers.

transformers' `save_pretrained` is tried once on a tiny model, and a release that passes is left alone. For PEFT's,
and on several ranks, the bug is assumed.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import suppress
from functools import cache
from typing import Any

from compatfix.core import compiled, gate
from compatfix.core.calls import CONTRADICTS, SAME_RESULT, Call, Edit
from compatfix.core.compiled import INNER
from compatfix.core.fix import Fix, source
from compatfix.core.patching import Proxy, Shadow
from compatfix.core.versions import Span
from compatfix.files import saving
from compatfix.files.formats import weight_files
from compatfix.training import resuming

_ID = "compiled-names"
_WAS = "a compiled model would have been saved under keys that do not load"
_NOW = "it now has the keys of the uncompiled model"


def _renamed(tensors: dict[str, Any]) -> dict[str, Any]:
    return {name.replace(f"{INNER}.", ""): tensor for name, tensor in tensors.items()}


@cache
def _writes_names_as_they_are() -> bool:
    """Try transformers' `save_pretrained` on a tiny model, but not among ranks, where a save may be a collective."""
    torch, transformers = sys.modules["torch"], sys.modules["transformers"]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return True
    save = transformers.PreTrainedModel.save_pretrained
    while type(save) is Proxy:  # the other fixes need not hear of it
        save = save.__wrapped__
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:  # some releases raise on a compiled part
        model, part = transformers.PreTrainedModel(transformers.PretrainedConfig()), torch.nn.Module()
        part.weight = torch.nn.Parameter(torch.zeros(1, device="cpu"))
        model.part = torch.compile(part, backend="eager")
        save(model, folder)
        return list(weight_files.names(folder) or ()) != ["part.weight"]
    return True


def _uncompile(save: saving.Save) -> Edit | None:
    given = save.kwargs.get("state_dict")
    is_misnamed = any(INNER in name for name in given or ())
    if not (is_misnamed or compiled.has_wrappers(save.saved)):
        return None
    if save.kind is saving.MODEL and not _writes_names_as_they_are():
        return None
    arguments = {"state_dict": _renamed(given)} if given and is_misnamed else {}
    was = _WAS if is_misnamed or not given else ""
    return Edit(CONTRADICTS, was, _NOW, arguments, during=[compiled.without_wrappers(save.saved)])


def _save_the_inner(call: Call) -> Edit | None:
    """A module without `save_pretrained` is saved as a bare state dict, for its owner to load as they see fit."""
    inner = compiled.inner(call.instance.model)
    if inner is call.instance.model or not hasattr(inner, "save_pretrained"):
        return None
    during = [Shadow(call.instance, "model", inner)]
    return (
        Edit(CONTRADICTS, _WAS, _NOW, during=during)
        if _writes_names_as_they_are()
        else Edit(SAME_RESULT, during=during)
    )


def _load_into_the_inner(call: Call) -> Edit | None:
    is_wrapped = any(INNER in name for name in call["peft_model_state_dict"])
    if is_wrapped or not compiled.has_wrappers(call["model"]):
        return None
    return Edit(CONTRADICTS, during=[compiled.without_wrappers(call["model"])])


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
        *saving.BEFORE.add(_uncompile, saving.MODEL, saving.ADAPTER),
        gate.before("transformers.trainer:Trainer._save", _save_the_inner),
        gate.before("peft.peft_model:set_peft_model_state_dict", _load_into_the_inner),
        *resuming.HOOKS,
    ),
    only_if="you call torch.compile on the model or its layers yourself",
)
