"""`add_weighted_adapter` folds each adapter's scale into the new weights, and then applies a scale again.

The new adapter inherits `use_rslora`, and the SVD methods weight updates that are scaled already. DoRA's magnitudes are
not combined at all.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import ARITHMETIC, Call, Edit
from compatfix.core.fix import Fix
from compatfix.core.patching import Shadow
from compatfix.core.versions import Span, loaded_in
from compatfix.errors import IgnoredSettingError

_ID = "weighted-adapters"
_MODEL = "peft.tuners.lora.model:LoraModel"


def _unscale(call: Call) -> Edit | None:
    configs = [call.instance.peft_config.get(name) for name in call["adapters"]]
    if not configs or None in configs or call["adapter_name"] in call.instance.peft_config:
        return None
    if any(getattr(config, "use_dora", False) for config in configs):
        raise IgnoredSettingError(
            "add_weighted_adapter ignores DoRA's magnitudes, so the result would be none of these adapters. Merge each "
            "into a copy of the base model, and average those."
        )
    if not configs[0].use_rslora:
        return None
    was, now = "the combined adapter would have had rsLoRA's scale twice", "it now has it once"
    return Edit(ARITHMETIC, was, now, during=[Shadow(configs[0], "use_rslora", False)])


def _unscale_weights(call: Call) -> Edit | None:
    scales = [call["target"].scaling.get(name) or 1 for name in call["adapters"]]
    if set(scales) == {1} or not loaded_in("peft", Span(fixed="0.21.0")):
        return None
    weights = [weight / scale for weight, scale in zip(call["weights"], scales)]
    was, now = "combining adapters by SVD would have applied lora_alpha / r twice", "it is now applied once"
    return Edit(ARITHMETIC, was, now, {"weights": weights})


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="add_weighted_adapter gives another adapter than the weighted sum, for rsLoRA, DoRA or an SVD method.",
    symptom="No message is printed. One adapter combined with a weight of 1 gives other outputs than itself.",
    remedy="Each scale is applied once, and DoRA raises IgnoredSettingError, as PEFT 0.22 refuses it too.",
    upstream="https://github.com/huggingface/peft/issues/3761",
    affects=({"peft": Span("0.10.0", "0.22.0")},),
    hooks=(
        gate.before(f"{_MODEL}.add_weighted_adapter", _unscale, takes=("adapters", "adapter_name")),
        gate.before(
            f"{_MODEL}._svd_generalized_task_arithmetic_weighted_adapter", _unscale_weights, takes=("target", "weights")
        ),
    ),
    changes_numbers=True,
    only_if="you combine adapters",
    bites_if=[["after-training"]],
)
