"""`DataCollatorForLanguageModeling` masks by the padding token's id, not by the attention mask."""

from __future__ import annotations

from compatfix.core.record import CHOICE, Fix, issue
from compatfix.core.versions import Span

FIX = Fix(
    id="eos-as-padding",
    severity="wrong-training",
    summary="DataCollatorForLanguageModeling, SFTTrainer's default up to TRL 0.16.0, never trains the end of a text.",
    symptom="No message is printed. The fine-tuned model does not stop generating.",
    remedy="Nothing: rows that you padded yourself rely on that mask.",
    upstream=issue(23530),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["causal-model", "eos-is-padding"]],
    hooks=(),
    kind=CHOICE,
    advice="Give the tokenizer a pad_token of its own, or make the labels yourself and use DataCollatorForSeq2Seq.",
    only_if="pad_token is eos_token",
)
