"""Later releases renamed the layers of CLIP, ViT and others, and fused a mixture's experts.

`from_pretrained` converts their keys, and nothing else does.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType

from compatfix.core import gate
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.protocols import Module
from compatfix.core.versions import Span, loaded_in

_ID = "renamed-modules"
_MODEL, _PEFT = "transformers.modeling_utils:PreTrainedModel", "peft.peft_model:PeftModel"


def _patch(patcher: Patcher, modeling: ModuleType) -> None:
    def post_init(stock: Callable[..., None], model: Module, /) -> None:
        stock(model)
        gate.lazy(f"{__name__}.attributes:adapt")(patcher, seen, model)

    seen: set[type] = set()
    if loaded_in("transformers", Span("5.0.0")):
        patcher.wrap(modeling.PreTrainedModel, "post_init", post_init)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="An adapter or a state dict of CLIP, ViT or a mixture of experts does not load on another release.",
    symptom=(
        'With strict=False no tensor is loaded, in silence. PEFT raises "Target modules {...} not found in the base '
        'model".'
    ),
    remedy=(
        "A key or a target that has no place is translated to this release's name, and old attributes can be read."
    ),
    upstream=source("transformers", "5.9.0", "conversion_mapping.py"),
    affects=({"transformers": Span("4.38.0")},),
    hooks=(
        gate.before(f"{_MODEL}._load_from_state_dict", f"{__name__}.states:rename_keys"),
        Hook("transformers.modeling_utils", _patch),
        gate.before(f"{_PEFT}.from_pretrained PeftModel.load_adapter", f"{__name__}.adapters:note_file"),
        gate.before(f"{_MODEL}.load_adapter", f"{__name__}.adapters:note_file"),
        gate.before("peft.tuners.tuners_utils:BaseTuner.inject_adapter", f"{__name__}.adapters:retarget"),
    ),
    requires=("adapter-keys", "wrapped-keys"),
    errors=[
        "not found in the base model",
        "object has no attribute text_model",
        "object has no attribute vision_model",
    ],
    only_if="an adapter, a state dict or a script comes from a release with other names for the model's layers",
    bites_if=[["other-keys", "renamed-layers"]],
)
