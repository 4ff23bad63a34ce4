"""What every config had in transformers 4. The mechanism is in `legacy/models/configs.py`."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.fix import OLD_CODE, OWN_MODEL, Fix, source
from compatfix.core.versions import Span

_CONFIGS = "compatfix.legacy.models.configs"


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
    hooks=(
        gate.installing("transformers.configuration_utils", f"{_CONFIGS}:install"),
        gate.before("transformers.modeling_utils:PreTrainedModel.__init__", f"{_CONFIGS}:note_model", when=OWN_MODEL),
    ),
    kind=OLD_CODE,
)
