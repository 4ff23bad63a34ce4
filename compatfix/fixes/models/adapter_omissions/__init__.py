"""PEFT saves its own tensors and `modules_to_save`. What else differs from the base is lost: a pooler that loading
drew, a bias or a norm that was trained, running statistics, an earlier adapter that was merged.

PEFT loads an adapter's file with `load_state_dict`, so such a tensor needs only to be in it, under its own name.
"""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.fixes.guard import deciding
from compatfix.fixes.models import samples
from compatfix.fixes.models.adapter_omissions import base
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module

_ID = "adapter-omissions"


def _from_pretrained(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = stock(*args, **{**kwargs, "output_loading_info": True})
    model, report = result
    with deciding(_ID):
        resized = (one if isinstance(one, str) else one[0] for one in report["mismatched_keys"]) if report else ()
        base.note_loading(model, [*report["missing_keys"], *resized] if report else [])
    return result if kwargs.get("output_loading_info") else model


def _save_whole(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
    result = stock(model, *args, **kwargs)
    if not getattr(model, "_hf_peft_config_loaded", False):
        with deciding(_ID):
            base.note_saving(model)
    return result


def _adapting(stock: Any, adapted: Module, /, model: Module, *args: Any, **kwargs: Any) -> None:
    with deciding(_ID):
        base.before_adapter(model)
    stock(adapted, model, *args, **kwargs)
    with deciding(_ID):
        base.after_adapter(model, adapted.peft_config)


def _embeddings(model: Module) -> set[Module]:
    layers = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    return {module for layer in layers if layer is not None for module in layer.modules()}


def _is_quantized(one: samples.Held) -> bool:
    """A state dict shows such a parameter as a plain tensor of integers."""
    return one.name in one.module._parameters and not one.tensor.is_floating_point()


def _complete(saved: dict[str, Any], model: Module, inner: Module, given: dict[str, Any]) -> None:
    """Add to what PEFT is about to write. `given` are the arguments by which it chose."""
    gathered, added, lost = given.get("state_dict"), [], []
    unwanted = _embeddings(inner) if given.get("save_embedding_layers") is False else set()
    needed = base.own_tensors(model, inner, gathered)
    lacking = [(one, value) for one, value in needed if one.path not in saved and one.module not in unwanted]
    # `hotswap_adapter` takes a file with LoRA's keys alone, and most scripts never read such a pooler.
    if lacking and all("lora_" in name for name in saved) and all(base.is_spare_pooler(one) for one, _ in lacking):
        messages.say_once('the new pooler is not saved. If you use pooler_output, set modules_to_save=["pooler"].')
        return
    for one, value in lacking:
        if value is not None and samples.is_whole(value) and not _is_quantized(one):
            saved[one.path] = value.detach()
            added.append(one.path)
        else:
            lost.append(one.path)
    if added:
        was = f"the adapter lacked {samples.listed(added)}, which its base model does not give"
        messages.acted(_ID, was, "its file now has them")
    if lost:
        messages.alarm(
            f"the adapter is saved without {samples.listed(lost)}, which its base model does not give. They are "
            "quantized, sharded or not in the state dict that was passed. Save the whole model too."
        )


def _patch_peft(patcher: Patcher, peft_model: Any) -> None:
    signature = functions.signature(peft_model.get_peft_model_state_dict)

    def state_dict(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        saved = stock(model, *args, **kwargs)
        with deciding(_ID):
            _complete(saved, model, model.get_base_model(), signature.bind(model, *args, **kwargs).arguments)
        return saved

    patcher.wrap(peft_model, "get_peft_model_state_dict", state_dict, takes=("state_dict",))
    patcher.wrap(peft_model.PeftModel, "__init__", _adapting, takes=("model",))


def _patch_tuners(patcher: Patcher, tuners: Any) -> None:
    patcher.wrap(tuners.BaseTuner, "__init__", _adapting, takes=("model",))


def _patch_models(patcher: Patcher, modeling: Any) -> None:
    cls = modeling.PreTrainedModel

    def state_dict(stock: Any, model: Module, /, *args: Any, **kwargs: Any) -> Any:
        """For an adapter that came by the model's own `add_adapter` or `load_adapter`."""
        saved = stock(model, *args, **kwargs)
        with deciding(_ID):
            _complete(saved, model, model, functions.signature(stock).bind(model, *args, **kwargs).arguments)
        return saved

    patcher.wrap(cls, "from_pretrained", _from_pretrained)
    patcher.wrap(cls, "save_pretrained", _save_whole)
    patcher.wrap(cls, "get_adapter_state_dict", state_dict)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A saved adapter lacks tensors that were trained or drawn at random, so it loads as another model.",
    symptom="No message is printed. The model scores well after training, and badly once its adapter is loaded again.",
    remedy="Each tensor that the base model does not give is written to the adapter's file.",
    upstream="https://github.com/huggingface/peft/issues/2171",
    affects=({"transformers": Span("4.38.0"), "peft": Span("0.10.0")},),
    bites_if=[["adapter", "base-changed"]],
    hooks=(
        Hook("transformers.modeling_utils", _patch_models),
        Hook("peft.peft_model", _patch_peft),
        Hook("peft.tuners.tuners_utils", _patch_tuners),
    ),
    only_if="the model has a new pooler or running statistics, you train biases or other weights beside the adapter, "
    "or an earlier adapter was merged, as TRL does when it is given an adapter and a peft_config",
)
