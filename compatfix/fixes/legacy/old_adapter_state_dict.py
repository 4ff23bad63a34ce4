"""alpaca-lora and its copies replace `model.state_dict` so that it gives only the adapter, as PEFT saves it.

From 0.3.0 PEFT looks in that dict for keys with the adapter's name, which it no longer has.
"""

from __future__ import annotations

from types import MethodType
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import ABSENT, CONTRADICTS, Call, Edit
from compatfix.core.fix import OLD_CODE, Fix
from compatfix.core.patching import Shadow
from compatfix.core.protocols import Module
from compatfix.core.versions import Span
from compatfix.files import saving

_ID = "old-adapter-state-dict"


def _is_as_saved(model: Module, keys: Any) -> bool:
    """Whether the keys have the adapter's tensors under their saved names, and none under its own."""
    names = [f".{adapter}." for adapter in model.peft_config]
    own = {key: key.replace(name, ".") for key, _ in model.named_parameters() for name in names if name in key}
    return own.keys().isdisjoint(keys) and not set(own.values()).isdisjoint(keys)


def _use_own_method(call: Call) -> Edit | None:
    model = call.instance
    if "state_dict" not in vars(model) or not _is_as_saved(model, model.state_dict()):
        return None
    messages.say_once(
        "The script replaces model.state_dict with a function that returns only the adapter, so PEFT would save and "
        "load no weights. compatfix uses the original method for both. Remove the replacement."
    )
    is_passed = _is_as_saved(model, call.kwargs.get("state_dict") or ())  # by Trainer, from the replacement
    own_method = Shadow(model, "state_dict", MethodType(type(model).state_dict, model))
    return Edit(CONTRADICTS, arguments={"state_dict": ABSENT} if is_passed else {}, during=[own_method])


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="A script that replaces model.state_dict as alpaca-lora does saves an empty adapter, or loads none.",
    symptom='adapter_model.safetensors holds no tensor, or "Found missing adapter keys" when the best model is loaded.',
    remedy="PEFT saves and loads the adapter through the model's original state_dict method.",
    upstream="https://github.com/huggingface/peft/blob/v0.3.0/src/peft/utils/save_and_load.py",
    affects=({"peft": Span("0.3.0")},),
    bites_if=[["old-code"]],
    hooks=(
        gate.before("peft.peft_model:PeftModel.load_adapter", _use_own_method),
        *saving.BEFORE.add(_use_own_method, saving.ADAPTER),
    ),
    kind=OLD_CODE,
)
