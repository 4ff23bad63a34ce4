"""Model classes written for transformers 4, as most remote code is. The mechanism is in `legacy/tying.py`."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import OLD_CODE, Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.legacy import tying
from compatfix.runtime.patching import Patcher


def _patch(patcher: Patcher, module: Any) -> None:
    tying.install(patcher, module)


FIX = Fix(
    id="old-model-classes",
    severity="crash",
    summary="A model that does not call post_init, or has a list as _tied_weights_keys, cannot be loaded or saved.",
    symptom="\"object has no attribute 'all_tied_weights_keys'\", \"'list' object has no attribute 'keys'\", or "
    "\"tie_weights() got an unexpected keyword argument 'recompute_mapping'\".",
    errors=[
        "has no attribute all_tied_weights_keys",
        "list object has no attribute keys",
        "got an unexpected keyword argument recompute_mapping",
    ],
    remedy="Its output embeddings are tied to its input embeddings as transformers 4 tied them.",
    upstream=issue(43883),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    kind=OLD_CODE,
)
