"""TRL's trainers silence a warning through `model.warnings_issued`, which transformers 5.1 removed."""

from __future__ import annotations

from typing import Any

from compatfix.core import messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import CLASH, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span


class _Issued:
    """An empty dict for each model that asks. Nothing reads it any more."""

    def __get__(self, model: object, owner: type | None = None) -> Any:
        if model is None:
            return self
        messages.helped(FIX.id, RAISES)
        return vars(model).setdefault("warnings_issued", {})


def _patch(patcher: Patcher, module: Any) -> None:
    patcher.set(module.PreTrainedModel, "warnings_issued", _Issued())


FIX = Fix(
    id="trl-warnings-issued",
    severity="crash",
    summary="TRL's DPO, GRPO and other trainers crash when they are created.",
    symptom="\"'LlamaForCausalLM' object has no attribute 'warnings_issued'\".",
    errors=["object has no attribute warnings_issued"],
    remedy="Every model has the warnings_issued attribute again.",
    upstream=source("trl", "0.27.1", "trainer/dpo_trainer.py"),
    affects=({"trl": Span("0.13.0", "0.27.2"), "transformers": Span("5.1.0")},),
    bites_if=[["preference-trainer"]],
    hooks=(Hook("transformers.modeling_utils", _patch),),
    kind=CLASH,
)
