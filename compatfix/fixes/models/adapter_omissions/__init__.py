"""PEFT saves its own tensors and `modules_to_save`. What else differs from the base is lost: a pooler that was
randomly initialized, a bias or a norm that was trained, running statistics, an earlier adapter that was merged.

`base` finds those tensors. They go into the adapter's file, as `modules_to_save` where PEFT allows that.
`sharing` keeps them out of the way of a model's other adapters.
"""

from __future__ import annotations

from types import ModuleType

from compatfix.core import gate
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.files import loading, saving

_MODEL, _PEFT = "transformers.modeling_utils:PreTrainedModel", "peft.peft_model:PeftModel"
_TUNER = "peft.tuners.tuners_utils:BaseTuner"
_WITH_PEFT = ("peft.peft_model", f"{_MODEL}.load_adapter")

_COMBINING = {
    "set_adapter": "select",
    "_check_add_weighted_adapter": "check",
    "add_weighted_adapter": "weight",
    "_unload_and_optionally_merge": "unload",
}


def _patch_tuner(patcher: Patcher, module: ModuleType) -> None:
    """Which class defines these methods depends on the release."""
    tuner = next(getattr(module, name) for name in ("LoraModel", "IA3Model", "BaseTuner") if hasattr(module, name))
    for name in _COMBINING.keys() & vars(tuner):
        patcher.wrap(tuner, name, gate.lazy(f"{__name__}.combining:{_COMBINING[name]}"))


FIX = Fix(
    id="adapter-omissions",
    severity="lost-work",
    summary="A saved adapter lacks tensors that were trained or randomly initialized, so it loads as another model.",
    symptom="No message is printed. The model scores well after training, and badly once its adapter is loaded again.",
    remedy="Each tensor that the base model cannot supply is written to the adapter's file, in modules_to_save.",
    upstream="https://github.com/huggingface/peft/issues/2171",
    affects=({"transformers": Span("4.38.0"), "peft": Span("0.10.0")},),
    bites_if=[["adapter", "base-changed"]],
    hooks=(
        *loading.AFTER.add(f"{__name__}.base:note_loading", loading.MODEL),
        *saving.FILES.add(f"{__name__}.writing:complete_config", saving.MODEL, saving.ADAPTER),
        gate.after("peft.peft_model:get_peft_model_state_dict", f"{__name__}.writing:complete_state_dict"),
        gate.after(f"{_MODEL}.get_adapter_state_dict", f"{__name__}.writing:complete_state_dict", _WITH_PEFT),
        gate.after(f"{_PEFT}.load_adapter PeftModel.set_adapter", f"{__name__}.combining:follow_adapter"),
        *(
            gate.around(f"{cls}.load_adapter", f"{__name__}.reading:load_adapter", when=_WITH_PEFT)
            for cls in (_MODEL, _PEFT)
        ),
        *(
            gate.around(f"{cls}.set_adapter", f"{__name__}.combining:select", when=_WITH_PEFT)
            for cls in (_MODEL, _PEFT)
        ),
        *(gate.around(f"{cls}.__init__", f"{__name__}.combining:adapt", takes=("model",)) for cls in (_PEFT, _TUNER)),
        gate.before(f"{_TUNER}.inject_adapter", f"{__name__}.combining:make_room", takes=("model", "adapter_name")),
        *(Hook(f"peft.tuners.{module}", _patch_tuner) for module in ("tuners_utils", "lora.model", "ia3.model")),
    ),
    only_if="the model has a new pooler or running statistics, you train biases or other weights outside the adapter, "
    "or an earlier adapter was merged, as TRL does when it is given an adapter and a peft_config",
)
