"""Seq2SeqTrainer gathers without trimming the last batch. The mechanism is in `gathering`."""

from __future__ import annotations

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.fixes.data import _gathering as gathering

FIX = Fix(
    id=gathering.SEQ2SEQ,
    severity="wrong-scale",
    summary="Seq2SeqTrainer evaluates some examples twice on several ranks, and weights a short last batch like a full "
    "one.",
    symptom="No message is printed. There are more predictions than examples, and scores depend on the number of GPUs.",
    remedy="The duplicates that pad the last batch are trimmed, with all the sequences that were generated for them.",
    upstream=issue(30767),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["evaluated", "seq2seq-trainer"]],
    hooks=(gathering.hook(gathering.SEQ2SEQ),),
    changes_numbers=True,
    only_if="you evaluate with Seq2SeqTrainer, and the last batch is not full",
)
