"""YaRN needs a factor and the original length. Before 4.56 one of the two is taken from `max_position_embeddings`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in

_ID = "yarn-length"


def _compute(stock: Callable[..., Any], /, config: Any, *args: Any, **kwargs: Any) -> Any:
    """Upstream gets a copy of the config, with the length from which it derives the right value."""
    scaling = getattr(config, "rope_scaling", None) or {}
    length = scaling.get("original_max_position_embeddings")
    if length and loaded_in("transformers", Span("4.51.0")):
        length = length * scaling["factor"] if scaling.get("factor") else None
    if length and length != config.max_position_embeddings:
        (config := copy.copy(config)).max_position_embeddings = length
        messages.acted(_ID, "YaRN ignored its factor or its original length", "both are now used", CONTRADICTS)
    return stock(config, *args, **kwargs)


def _patch(patcher: Patcher, rope: ModuleType) -> None:
    patcher.set(rope.ROPE_INIT_FUNCTIONS, "yarn", patcher.switched(rope.ROPE_INIT_FUNCTIONS["yarn"], _compute))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="YaRN computes other positions than the config's rope_scaling says.",
    symptom=(
        "The model is worse on long texts. A warning may name an unrecognized key, or a factor that does not match."
    ),
    remedy="The factor and original_max_position_embeddings are both used, as from 4.56.",
    upstream="https://github.com/huggingface/transformers/compare/v4.55.4...v4.56.0",
    affects=({"transformers": Span("4.43.2", "4.56.0")},),
    hooks=(Hook("transformers.modeling_rope_utils", _patch),),
    changes_numbers=True,
    only_if="the config has YaRN with original_max_position_embeddings",
    bites_if=[["yarn"]],
)
