"""Adds what the base model cannot supply to an adapter's files."""

from __future__ import annotations

from typing import Any

from compatfix.core import messages, tensors
from compatfix.core.calls import Call
from compatfix.core.protocols import Module, Tensor
from compatfix.files import saving
from compatfix.fixes.models.adapter_omissions import base, modules_to_save
from compatfix.fixes.models.adapter_omissions.base import ID, embeddings, inner_of


def _can_be_saved(held: tensors.Held, value: Tensor | None) -> bool:
    """A state dict shows a quantized parameter as a plain tensor of integers."""
    return value is not None and tensors.is_whole(value) and (held.tensor.is_floating_point() or not held.is_parameter)


def _complete(saved: dict[str, Tensor], model: Module, inner: Module, given: dict[str, Any]) -> None:
    """Add to what PEFT is about to write. `given` are the arguments by which it chose."""
    gathered = given.get("state_dict")
    unwanted = embeddings(inner) if given.get("save_embedding_layers") is False else set()
    lacking = [pair for pair in base.needed(model, inner, gathered, saved) if pair[0].module not in unwanted]
    # `hotswap_adapter` takes a file with LoRA's keys alone, and most scripts never read such a pooler.
    is_plain = all("lora_" in name for name in saved)
    if lacking and is_plain and all(base.is_spare_pooler(one) for one, _ in lacking):
        messages.say_once('the new pooler is not saved. If you use pooler_output, set modules_to_save=["pooler"].')
        return
    added = [(one, value) for one, value in lacking if _can_be_saved(one, value)]
    if added and (save := saving.current()):
        adapter = given.get("adapter_name") or (model.active_adapters()[0] if inner is model else "default")
        listed = getattr(model.peft_config[adapter], "modules_to_save", None) or ()
        entries = modules_to_save.complete_layers(saved, [one for one, _ in added], inner, listed, gathered)
        save.notes.setdefault(ID, {})[adapter if save.kind is saving.ADAPTER else "default"] = entries
    if added:
        saved.update({one.path: value.detach() for one, value in added})  # type: ignore[union-attr]
        was = (
            f"the saved adapter would have lacked {tensors.listed((one.path for one, _ in added))}, which its base "
            "model cannot supply"
        )
        messages.acted(ID, was, "its file now has them")
    if lost := [one.path for one, value in lacking if not _can_be_saved(one, value)]:
        messages.alarm(
            f"{ID}: the adapter is saved without {tensors.listed(lost)}, which its base model cannot supply. They "
            "are quantized, sharded or not in the state dict that was passed. Save the whole model too."
        )


def complete_state_dict(call: Call) -> None:
    """After PEFT's `get_peft_model_state_dict`, or a model's `get_adapter_state_dict`."""
    model = call.args[0] if call.args else call["model"]
    _complete(saved := dict(call.result), model, inner_of(model), call.named())
    call.result = saved


def complete_config(save: saving.Save) -> None:
    """Once the files are written."""
    if save.kind is saving.MODEL and not getattr(save.saved, "_hf_peft_config_loaded", False):
        base.note_saving(save.saved)
    for adapter, entries in save.notes.get(ID, {}).items():
        file = save.folder / ("" if adapter == "default" else adapter) / "adapter_config.json"
        if entries and file.is_file() and save.kwargs.get("is_main_process", True):
            modules_to_save.add_to_config(file, entries)
