"""PEFT saves its own tensors and `modules_to_save`. What else differs from the base is lost: a pooler that was
randomly initialized, a bias or a norm that was trained, running statistics, an earlier adapter that was merged.

`saving.adapter_base` finds those tensors. They go into the adapter's file, as `modules_to_save` where PEFT allows that.
"""

from __future__ import annotations

from typing import Any

from compatfix import loading, saving
from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime import functions, messages, tensors
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module, Tensor
from compatfix.saving import adapter_base, adapter_modules

_ID = "adapter-omissions"


def _loaded(load: loading.Load) -> None:
    if load.weights:
        adapter_base.note_loading(load.weights)


def _saved(save: saving.Save) -> None:
    if save.kind is saving.MODEL and not getattr(save.saved, "_hf_peft_config_loaded", False):
        adapter_base.note_saving(save.saved)
    for adapter, entries in save.notes.get(_ID, {}).items():
        file = save.folder / ("" if adapter == "default" else adapter) / "adapter_config.json"
        if entries and file.is_file() and save.kwargs.get("is_main_process", True):
            adapter_modules.add_to_config(file, entries)


def _adapting(stock: Any, adapted: Module, /, model: Module, *args: Any, **kwargs: Any) -> None:
    with fail_safe(_ID):
        adapter_base.before_adapter(model)
    stock(adapted, model, *args, **kwargs)
    with fail_safe(_ID):
        adapter_base.after_adapter(model, adapted.peft_config)


def _switching(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `load_adapter` and `set_adapter`."""
    result = stock(model, *args, **kwargs)
    with fail_safe(_ID):
        adapter_modules.follow_active_adapter(model)
        adapter_modules.freeze(model)
    return result


def _embeddings(model: Module) -> set[Module]:
    layers = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    return {module for layer in layers if layer is not None for module in layer.modules()}


def _can_be_saved(one: tensors.Held, value: Tensor | None) -> bool:
    """A state dict shows a quantized parameter as a plain tensor of integers."""
    return value is not None and tensors.is_whole(value) and (one.tensor.is_floating_point() or not one.is_parameter)


def _complete(saved: dict[str, Tensor], model: Module, inner: Module, given: dict[str, Any]) -> None:
    """Add to what PEFT is about to write. `given` are the arguments by which it chose."""
    gathered = given.get("state_dict")
    unwanted = _embeddings(inner) if given.get("save_embedding_layers") is False else set()
    lacking = [pair for pair in adapter_base.needed(model, inner, gathered, saved) if pair[0].module not in unwanted]
    # `hotswap_adapter` takes a file with LoRA's keys alone, and most scripts never read such a pooler.
    is_plain = all("lora_" in name for name in saved)
    if lacking and is_plain and all(adapter_base.is_spare_pooler(one) for one, _ in lacking):
        messages.say_once('the new pooler is not saved. If you use pooler_output, set modules_to_save=["pooler"].')
        return
    added = [(one, value) for one, value in lacking if _can_be_saved(one, value)]
    if added and (save := saving.current()):
        adapter = given.get("adapter_name") or (model.active_adapters()[0] if inner is model else "default")
        listed = getattr(model.peft_config[adapter], "modules_to_save", None) or ()
        entries = adapter_modules.complete_layers(saved, [one for one, _ in added], inner, listed, gathered)
        save.notes.setdefault(_ID, {})[adapter if save.kind is saving.ADAPTER else "default"] = entries
    if added:
        saved.update({one.path: value.detach() for one, value in added})  # type: ignore[union-attr]
        was = (
            f"the saved adapter would have lacked {tensors.listed((one.path for one, _ in added))}, which its base "
            "model cannot supply"
        )
        messages.acted(_ID, was, "its file now has them")
    if lost := [one.path for one, value in lacking if not _can_be_saved(one, value)]:
        messages.alarm(
            f"{_ID}: the adapter is saved without {tensors.listed(lost)}, which its base model cannot supply. They "
            "are quantized, sharded or not in the state dict that was passed. Save the whole model too."
        )


def _state_dict(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    saved = stock(model, *args, **kwargs)
    with fail_safe(_ID):
        inner = model.get_base_model() if hasattr(type(model), "get_base_model") else model
        _complete(saved, model, inner, functions.signature(stock).bind(model, *args, **kwargs).arguments)
    return saved


def _patch_peft(patcher: Patcher, peft_model: Any) -> None:
    patcher.wrap(peft_model, "get_peft_model_state_dict", _state_dict, takes=("state_dict",))
    patcher.wrap(peft_model.PeftModel, "__init__", _adapting, takes=("model",))
    for name in ("load_adapter", "set_adapter"):
        patcher.wrap(peft_model.PeftModel, name, _switching)


def _patch_tuners(patcher: Patcher, tuners: Any) -> None:
    patcher.wrap(tuners.BaseTuner, "__init__", _adapting, takes=("model",))


def _patch_models(patcher: Patcher, modeling: Any) -> None:
    """For an adapter that came by the model's own `add_adapter` or `load_adapter`."""
    patcher.wrap(modeling.PreTrainedModel, "get_adapter_state_dict", _state_dict)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A saved adapter lacks tensors that were trained or randomly initialized, so it loads as another model.",
    symptom="No message is printed. The model scores well after training, and badly once its adapter is loaded again.",
    remedy="Each tensor that the base model cannot supply is written to the adapter's file, in modules_to_save.",
    upstream="https://github.com/huggingface/peft/issues/2171",
    affects=({"transformers": Span("4.38.0"), "peft": Span("0.10.0")},),
    bites_if=[["adapter", "base-changed"]],
    hooks=(
        Hook("transformers.modeling_utils", _patch_models),
        *loading.AFTER.add(_ID, _loaded, loading.MODEL),
        *saving.FILES.add(_ID, _saved, saving.MODEL, saving.ADAPTER),
        Hook("peft.peft_model", _patch_peft),
        Hook("peft.tuners.tuners_utils", _patch_tuners),
    ),
    only_if="the model has a new pooler or running statistics, you train biases or other weights outside the adapter, "
    "or an earlier adapter was merged, as TRL does when it is given an adapter and a peft_config",
)
