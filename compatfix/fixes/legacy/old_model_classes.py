"""Model classes written for transformers 4, as most remote code is. The mechanism is in `legacy/tying.py`."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.fix import OLD_CODE, OWN_MODEL, Fix, issue
from compatfix.core.versions import Span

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
    remedy="The model's output and input embeddings are tied as in transformers 4, and parameters that it freezes stay "
    "frozen.",
    upstream=issue(43883),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["old-code"]],
    hooks=(gate.installing("transformers.modeling_utils", "compatfix.legacy.tying:install", when=OWN_MODEL),),
    kind=OLD_CODE,
)
