"""From 0.19 to 0.23 a conversation's prompt is measured without the header that opens the assistant's turn."""

from __future__ import annotations

from compatfix.core.fix import CHOICE, Fix
from compatfix.core.versions import Span

FIX = Fix(
    id="answer-header",
    severity="wrong-training",
    summary="SFTTrainer also trains on the header of the assistant's turn; before TRL 0.19 and from 0.24 it does not.",
    symptom="No message is printed. The loss differs from that of other releases, most where the answers are short.",
    remedy="Nothing: the answer is learned either way, and some recipes train the header on purpose.",
    upstream="https://github.com/huggingface/trl/issues/4147",
    affects=({"trl": Span("0.19.0", "0.24.0")},),
    bites_if=[["masked-prompts"]],
    hooks=(),
    kind=CHOICE,
    advice="To mask it, map the data set through trl.apply_chat_template first.",
    only_if="prompt and completion are lists of messages",
)
