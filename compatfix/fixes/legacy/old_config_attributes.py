"""What every config had in transformers 4. The mechanism is in `legacy/models/configs.py`."""

from __future__ import annotations

from types import ModuleType

from compatfix.core.record import OLD_CODE, Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher


def _patch(patcher: Patcher, module: ModuleType) -> None:
    from compatfix.legacy.models import configs

    configs.install(patcher, module)


def _patch_models(patcher: Patcher, module: ModuleType) -> None:
    from compatfix.legacy.models import configs

    configs.install_on_models(patcher, module)


FIX = Fix(
    id="old-config-attributes",
    severity="crash",
    summary="Model code for transformers 4 finds no pad_token_id or max_length on its config, and a dict as "
    "rope_scaling where it expects None.",
    symptom='"KeyError: \'type\'", "Unknown RoPE scaling type default", or "\'ChatGLMConfig\' object has no attribute '
    "'max_length'\".",
    errors=[
        "KeyError: type",
        "Unknown RoPE scaling type default",
        *(f"Config object has no attribute {name}" for name in ("max_length", "pad_token_id", "rope_theta")),
    ],
    remedy="A config gets the attributes of transformers 4 if its class, or its model's class, was written for it.",
    upstream=source("transformers", "5.0.0", "configuration_utils.py"),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.configuration_utils", _patch), Hook("transformers.modeling_utils", _patch_models)),
    kind=OLD_CODE,
)
