"""`generate` for a model class of transformers 4. The mechanism is in `legacy/models/generating.py`."""

from __future__ import annotations

import weakref
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import OLD_CODE, OWN_MODEL, Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in

_ID = "old-model-generation"
_POSITIONS = "cache_position"


def _without_positions(stock: Any, model: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """For a `forward` from before 4.38. Upstream's models work the positions out from the cache."""
    inputs = dict(stock(model, *args, **kwargs))
    if not functions.takes(model.forward, _POSITIONS):
        inputs.pop(_POSITIONS, None)
        messages.helped(_ID, RAISES)
    return inputs


def _patch(patcher: Patcher, modeling: Any) -> None:
    from compatfix.legacy.models import evidence, first_use

    earlier = weakref.WeakSet[type]()

    def adapt(cls: Any) -> None:
        if loaded_in("transformers", Span("4.46.0")):
            if evidence.generates_as_before(cls):
                from compatfix.legacy.models import generating

                generating.adapt(patcher, cls, earlier)
        elif evidence.extends_architecture(cls) and evidence.owner(cls, "forward") and cls.can_generate():
            patcher.wrap(cls, evidence.PREPARE, _without_positions)

    first_use.on_first_use(patcher, modeling.PreTrainedModel, adapt)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A model with its own forward or prepare_inputs_for_generation cannot generate, or generates wrong tokens.",
    symptom='"object has no attribute \'generate\'", or "forward() got an unexpected keyword argument '
    "'cache_position'\". Or no message is printed, and the model never gets its cache.",
    errors=[
        "object has no attribute generate",
        "has no attribute _extract_past_from_model_output",
        "forward() got an unexpected keyword argument cache",
    ],
    remedy="The class gets GenerationMixin, and its methods get the cache, attention mask and positions in the form "
    "that they were written for.",
    upstream=issue(36071),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.modeling_utils", _patch, when=OWN_MODEL),),
    kind=OLD_CODE,
)
