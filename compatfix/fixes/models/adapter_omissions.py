"""PEFT saves its own tensors and `modules_to_save`. What else differs from the base is lost: a pooler that was
randomly initialized, a bias or a norm that was trained, running statistics, an earlier adapter that was merged.

`saving.adapter_base` finds those tensors. They go into the adapter's file, as `modules_to_save` where PEFT allows that.
`saving.adapter_sharing` keeps them out of the way of a model's other adapters.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from compatfix import loading, saving
from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime import functions, messages, tensors
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher, intercept
from compatfix.runtime.protocols import Module, Tensor
from compatfix.saving import adapter_base, adapter_modules, adapter_sharing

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


def _warn_of_the_base(names: list[str]) -> None:
    if names:
        messages.alarm(
            f"{_ID}: this model's adapters were trained on different values of {tensors.listed(names, 1)}, and they "
            "share the base model's. For an adapter's exact outputs, load it alone."
        )


def _inner(model: Module) -> Module:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _to_load(model: Module, saved: dict[str, Tensor], adapter: str, is_new: bool) -> dict[str, Tensor]:
    """An adapter's file, without what would change the base under the adapters that the model already has."""
    adapter_modules.follow_configs(model)
    foreign = adapter_sharing.for_the_base(model, saved, adapter, _embeddings(_inner(model)))
    changing = {name: one for name, one in foreign.items() if adapter_sharing.differs(one.tensor, saved[name])}
    if not is_new or len(model.peft_config) == 1:
        for one in changing.values():
            adapter_base.note_overwriting(one)
        return saved
    _warn_of_the_base([one.path for one in changing.values()])
    held = adapter_base.base_tensors(model, model.peft_config)
    given = {one.path for one in foreign.values()}
    if earlier := [one.path for one in held if adapter_base.was_overwritten(one) and one.path not in given]:
        messages.alarm(
            f"{_ID}: an adapter that was loaded earlier has replaced the base model's {tensors.listed(earlier, 1)}, "
            "which changes this one's outputs. Load this adapter first, or alone."
        )
    return {name: one for name, one in saved.items() if name not in foreign}


def _loading(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `load_adapter`, PEFT's and the model's own. A name that the model has is a resume, which loads all."""
    import peft.utils

    known = set(getattr(model, "peft_config", ()))
    adapter = (args[1] if len(args) > 1 else kwargs.get("adapter_name")) or "default"

    def set_state_dict(load: Any, into: Module, saved: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        with fail_safe(_ID):
            saved = _to_load(into, saved, adapter, adapter not in known) if into is model else saved
        return load(into, saved, *args, **kwargs)

    def load_pretrained(load: Any, /, **given: Any) -> Any:
        with fail_safe(_ID):
            from compatfix.loading.stored import Stored

            stored = Stored(given["checkpoint_files"])
            saved = given["state_dict"] or {name: stored.tensor(name) for name in stored.names}
            if len(kept := _to_load(model, saved, adapter, adapter not in known)) < len(saved):
                given.update(state_dict=kept, checkpoint_files=[])
        return load(**given)

    with ExitStack() as stack:
        if hasattr(type(model), "_move_missing_keys_from_meta_to_device"):  # transformers 5 does not call PEFT's loader
            stack.enter_context(intercept(model, "_load_pretrained_model", load_pretrained))
        else:
            for module in (peft, peft.utils, peft.peft_model):
                stack.enter_context(intercept(module, "set_peft_model_state_dict", set_state_dict))
        return stock(model, *args, **kwargs)


def _injecting(stock: Any, tuner: Module, /, model: Module, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    with fail_safe(_ID):
        _warn_of_the_base(adapter_sharing.make_room(tuner, model, adapter_name))
    return stock(tuner, model, adapter_name, *args, **kwargs)


def _copied(model: Module, adapters: list[str]) -> list[adapter_sharing.Copied]:
    with fail_safe(_ID):
        return adapter_sharing.copied(model, adapters)
    return []


def _selecting(stock: Any, model: Module, /, adapter_name: str | list[str], *args: Any, **kwargs: Any) -> Any:
    """Wraps each `set_adapter`. Some refuse several names, or a name without a copy, once a layer has copies."""
    adapters = [adapter_name] if isinstance(adapter_name, str) else adapter_name
    layers = _copied(model, adapters)
    with adapter_sharing.without_copies(layers):
        result = stock(model, adapter_name, *args, **kwargs)
    if layers:
        with fail_safe(_ID):
            for layer in layers:
                layer.use(layer.choice(adapters), *args, **kwargs)
            adapter_modules.freeze(model)
            _warn_of_the_base([layer.path for layer in layers if layer.is_disputed(adapters)])
    return result


def _checking(stock: Any, tuner: Module, /, adapters: list[str], *args: Any, **kwargs: Any) -> Any:
    with adapter_sharing.without_copies(_copied(tuner, adapters)):
        return stock(tuner, adapters, *args, **kwargs)


def _weighting(
    stock: Any, tuner: Module, /, adapters: list[str], weights: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """PEFT gives the new adapter the first one's `modules_to_save`, as copies of the base's layers."""
    layers = [] if adapter_name in tuner.peft_config else _copied(tuner, adapters)
    result = stock(tuner, adapters, weights, adapter_name, *args, **kwargs)
    with fail_safe(_ID):
        for layer in layers:
            copies, chosen = layer.wrapper.modules_to_save, layer.choice(adapters)
            if chosen in layer.added and adapter_name in copies:
                copies[adapter_name].load_state_dict(copies[chosen].state_dict())
        _warn_of_the_base([layer.path for layer in layers if layer.is_disputed(adapters)])
    return result


def _unloading(stock: Any, tuner: Module, /, *args: Any, **kwargs: Any) -> Any:
    """PEFT refuses to merge two adapters' copies, or before 0.18 keeps the last one that was active."""
    given = {**dict(zip(functions.parameters(stock), (tuner, *args))), **kwargs}
    adapters = (given.get("adapter_names") or tuner.active_adapters) if given.get("merge", True) else []
    layers = _copied(tuner, adapters) if len(tuner.peft_config) > 1 else []
    with fail_safe(_ID):
        _warn_of_the_base([layer.path for layer in layers if layer.is_disputed(adapters)])
        for layer in layers:
            chosen = layer.choice(adapters)
            layer.put(layer.wrapper.modules_to_save[chosen] if chosen else layer.wrapper.original_module)
    try:
        return stock(tuner, *args, **kwargs)
    except Exception:
        for layer in layers:
            layer.put(layer.wrapper)
        raise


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
        _complete(saved, model, _inner(model), functions.signature(stock).bind(model, *args, **kwargs).arguments)
    return saved


def _patch_peft(patcher: Patcher, peft_model: Any) -> None:
    patcher.wrap(peft_model, "get_peft_model_state_dict", _state_dict, takes=("state_dict",))
    patcher.wrap(peft_model.PeftModel, "__init__", _adapting, takes=("model",))
    for name in ("load_adapter", "set_adapter"):
        patcher.wrap(peft_model.PeftModel, name, _switching)
    patcher.wrap(peft_model.PeftModel, "load_adapter", _loading)
    patcher.wrap(peft_model.PeftModel, "set_adapter", _selecting, takes=("adapter_name",))


def _patch_tuners(patcher: Patcher, tuners: Any) -> None:
    patcher.wrap(tuners.BaseTuner, "__init__", _adapting, takes=("model",))
    patcher.wrap(tuners.BaseTuner, "inject_adapter", _injecting, takes=("model", "adapter_name"))
    _patch_combining(patcher, tuners.BaseTuner)


def _patch_combining(patcher: Patcher, tuner: type) -> None:
    """Which class defines these methods depends on the release."""
    wrappers = {
        "set_adapter": _selecting,
        "_check_add_weighted_adapter": _checking,
        "add_weighted_adapter": _weighting,
        "_unload_and_optionally_merge": _unloading,
    }
    for name in wrappers.keys() & vars(tuner):
        patcher.wrap(tuner, name, wrappers[name])


def _patch_models(patcher: Patcher, modeling: Any) -> None:
    """For an adapter that came by the model's own `add_adapter` or `load_adapter`."""
    patcher.wrap(modeling.PreTrainedModel, "get_adapter_state_dict", _state_dict)
    patcher.wrap(modeling.PreTrainedModel, "load_adapter", _loading)
    patcher.wrap(modeling.PreTrainedModel, "set_adapter", _selecting, takes=("adapter_name",))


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
        Hook("peft.tuners.lora.model", lambda patcher, lora: _patch_combining(patcher, lora.LoraModel)),
        Hook("peft.tuners.ia3.model", lambda patcher, ia3: _patch_combining(patcher, ia3.IA3Model)),
    ),
    only_if="the model has a new pooler or running statistics, you train biases or other weights outside the adapter, "
    "or an earlier adapter was merged, as TRL does when it is given an adapter and a peft_config",
)
