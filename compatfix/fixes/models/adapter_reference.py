"""Before 0.29, DPO's reference for a PEFT model is the model with its adapter off, even if that adapter is trained."""

from __future__ import annotations

from compatfix.core.fix import CHOICE, Fix
from compatfix.core.versions import Span

FIX = Fix(
    id="adapter-reference",
    severity="wrong-training",
    summary="DPO compares a trained adapter with the bare base model; from TRL 0.29, with the adapter as it began.",
    symptom="No message is printed. The first loss is not 0.693, and the first rewards are not 0.",
    remedy="Nothing: TRL documents either reference.",
    upstream="https://github.com/huggingface/trl/issues/1340",
    affects=({"trl": Span("0.11.4", "0.29.0"), "peft": Span()},),
    bites_if=[["dpo", "adapter", "trained-adapter"]],
    hooks=(),
    kind=CHOICE,
    advice="Merge the adapter and train a new one, or load it twice and set model_adapter_name and ref_adapter_name.",
    only_if="you give DPOTrainer a trained adapter and no ref_model",
)
