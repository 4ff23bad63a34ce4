"""`generate` for a model class of transformers 4. The mechanism is in `legacy/models/generating.py`."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import OLD_CODE, Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runtime.patching import Patcher

_ID = "old-model-generation"


def _patch(patcher: Patcher, modeling: Any) -> None:
    from compatfix.legacy.models import evidence, first_use

    def adapt(cls: type) -> None:
        if evidence.generates_as_before(cls):
            from compatfix.legacy.models import generating

            generating.adapt(patcher, cls)

    first_use.on_first_use(patcher, modeling.PreTrainedModel, _ID, adapt)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A model with its own forward or prepare_inputs_for_generation cannot generate, or generates other tokens.",
    symptom="\"object has no attribute 'generate'\", \"forward() got an unexpected keyword argument 'cache_position'\", "
    "or no message, because the model never gets its cache.",
    errors=[
        "object has no attribute generate",
        "has no attribute _extract_past_from_model_output",
        "forward() got an unexpected keyword argument cache",
    ],
    remedy="The class gets GenerationMixin, and its methods get the cache, mask and positions that they were written for.",
    upstream=issue(36071),
    affects=({"transformers": Span("4.49.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    kind=OLD_CODE,
)
