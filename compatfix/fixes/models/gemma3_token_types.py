"""From 5.0 to 5.5 the multimodal Gemma 3 refuses to train without `token_type_ids`, which only mark the images."""

from __future__ import annotations

from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span


def _patch(patcher: Patcher, modeling: Any) -> None:
    name = "create_causal_mask_mapping"
    place = list(functions.signature(getattr(modeling, name)).parameters).index("pixel_values")

    def masks(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        pictures = args[place] if len(args) > place else kwargs.get("pixel_values")
        if pictures is None and kwargs.get("is_training"):
            kwargs["is_training"] = False  # it only turns that check on
            messages.helped(FIX.id, RAISES)
        return stock(*args, **kwargs)

    patcher.wrap(modeling, name, masks, takes=("is_training",), traced=True)


FIX = Fix(
    id="gemma3-token-types",
    severity="crash",
    summary="The multimodal Gemma 3 cannot be trained on text alone.",
    symptom='"ValueError: `token_type_ids` is required as a model input when training".',
    errors=["token_type_ids is required as a model input"],
    remedy="A batch without images needs no token types. One with images still does.",
    upstream="https://github.com/huggingface/trl/issues/5032",
    affects=({"transformers": Span("5.0.0", "5.6.0")},),
    bites_if=[["multimodal-gemma3"]],
    hooks=(Hook("transformers.models.gemma3.modeling_gemma3", _patch),),
    only_if="you train Gemma 3 of 4B or more on text",
)
