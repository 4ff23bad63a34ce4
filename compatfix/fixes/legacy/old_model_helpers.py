"""Earlier calls of the helpers for masks and rotary embeddings. The mechanism is in `legacy/models/helpers.py`."""

from __future__ import annotations

from functools import partial
from typing import Any

from compatfix.core.record import OLD_CODE, Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher

_ID = "old-model-helpers"


def _patch(installer: str, patcher: Patcher, module: Any) -> None:
    from compatfix.legacy.models import helpers

    getattr(helpers, installer)(patcher, module)


def _patch_models(patcher: Patcher, modeling: Any) -> None:
    from compatfix.legacy.models import first_use, helpers

    helpers.install_on_models(patcher, modeling)
    first_use.on_first_use(patcher, modeling.PreTrainedModel, _ID, partial(helpers.rename_flags, patcher))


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
        Hook("transformers.modeling_utils", _patch_models),
        Hook("transformers.modeling_rope_utils", partial(_patch, "install_rope_table")),
        Hook("transformers.masking_utils", partial(_patch, "install_masks")),
        Hook("transformers.models.llama.modeling_llama", partial(_patch, "install_llama")),
    ),
    kind=OLD_CODE,
)
