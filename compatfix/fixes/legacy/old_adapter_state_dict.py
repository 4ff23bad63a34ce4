"""alpaca-lora and its copies replace `model.state_dict` so that it gives only the adapter, as PEFT saves it.

From 0.3.0 PEFT looks in that dict for keys with the adapter's name, which it no longer has.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import MethodType
from typing import Any

from compatfix import saving
from compatfix.core.record import OLD_CODE, Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher, Shadow
from compatfix.runtime.protocols import Module

_ID = "old-adapter-state-dict"


def _is_as_saved(model: Module, keys: Any) -> bool:
    """Whether the keys have the adapter's tensors under their saved names, and none under its own."""
    names = [f".{adapter}." for adapter in model.peft_config]
    own = {key: key.replace(name, ".") for key, _ in model.named_parameters() for name in names if name in key}
    return own.keys().isdisjoint(keys) and not set(own.values()).isdisjoint(keys)


def _with_own_method(model: Module) -> AbstractContextManager[None]:
    if "state_dict" not in vars(model) or not _is_as_saved(model, model.state_dict()):
        return nullcontext()
    messages.acted(_ID)
    messages.say_once(
        "The script replaces model.state_dict with a function that returns only the adapter, so PEFT would save and "
        "load no weights. compatfix uses the original method for both. Remove the replacement."
    )
    return Shadow(model, "state_dict", MethodType(type(model).state_dict, model))  # type: ignore[attr-defined]


def _save(save: saving.Save) -> None:
    if isinstance(context := _with_own_method(save.saved), Shadow):
        save.enter(context)
        if _is_as_saved(save.saved, save.kwargs.get("state_dict") or ()):  # Trainer passed what the replacement gave
            del save.kwargs["state_dict"]


def _load_adapter(stock: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any) -> Any:
    context: AbstractContextManager[None] = nullcontext()
    with fail_safe(_ID):
        context = _with_own_method(model)
    with context:
        return stock(model, *args, **kwargs)


def _patch(patcher: Patcher, module: Any) -> None:
    patcher.wrap(module.PeftModel, "load_adapter", _load_adapter)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A script that replaces model.state_dict as alpaca-lora does saves an empty adapter, or loads none.",
    symptom='adapter_model.safetensors holds no tensor, or "Found missing adapter keys" when the best model is loaded.',
    remedy="PEFT saves and loads the adapter through the model's original state_dict method.",
    upstream="https://github.com/huggingface/peft/blob/v0.3.0/src/peft/utils/save_and_load.py",
    affects=({"peft": Span("0.3.0")},),
    bites_if=[["old-code"]],
    hooks=(*saving.BEFORE.add(_ID, _save, saving.ADAPTER), Hook("peft.peft_model", _patch)),
    kind=OLD_CODE,
)
