"""Earlier calls of the helpers for masks and rotary embeddings. The mechanism is in `legacy/models/helpers.py`."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.fix import OLD_CODE, OWN_MODEL, Fix, source
from compatfix.core.versions import Span

_ID = "old-model-helpers"


_HELPERS = "compatfix.legacy.models.helpers"


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="LlamaRotaryEmbedding, ROPE_INIT_FUNCTIONS and create_causal_mask reject their old arguments.",
    symptom="\"KeyError: 'default'\", \"create_causal_mask() got an unexpected keyword argument 'input_embeds'\", or "
    "\"'int' object has no attribute 'max_position_embeddings'\".",
    errors=[
        "KeyError: default",
        "causal_mask() got an unexpected keyword argument",
        "int object has no attribute max_position_embeddings",
    ],
    remedy="compatfix translates the old arguments. A class with _supports_flash_attn_2 gets _supports_flash_attn.",
    upstream=source("transformers", "5.0.0", "modeling_rope_utils.py"),
    affects=({"transformers": Span("4.48.0")},),
    bites_if=[["old-code"]],
    hooks=(
        gate.installing("transformers.modeling_utils", f"{_HELPERS}:install_on_models", when=OWN_MODEL),
        gate.installing("transformers.modeling_rope_utils", f"{_HELPERS}:install_rope_table"),
        gate.installing("transformers.masking_utils", f"{_HELPERS}:install_masks"),
        gate.installing("transformers.models.llama.modeling_llama", f"{_HELPERS}:install_llama"),
    ),
    kind=OLD_CODE,
)
