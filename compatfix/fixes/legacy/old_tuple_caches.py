"""`past_key_values` as tuples, given to one of upstream's models. The mechanism is in `legacy/models/tuples.py`."""

from __future__ import annotations

from functools import partial
from typing import Any

from compatfix.core.fix import OLD_CODE, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_ID = "old-tuple-caches"


def _patch(patcher: Patcher, modeling: Any) -> None:
    from compatfix.legacy.models import first_use, tuples

    first_use.on_first_use(patcher, modeling.PreTrainedModel, partial(tuples.adapt, patcher), parents=True)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="The models of transformers reject past_key_values as a tuple of tensors for each layer.",
    symptom="\"'tuple' object has no attribute 'get_seq_length'\", or "
    '"The `past_key_values` should be either a `Cache` object or `None`".',
    errors=["tuple object has no attribute get_seq_length", "should be either a Cache object or None"],
    remedy="compatfix converts the tuples to a Cache for the call, and the model returns tuples.",
    upstream=source("transformers", "4.48.0", "models/llama/modeling_llama.py"),
    affects=({"transformers": Span("4.48.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    kind=OLD_CODE,
)
