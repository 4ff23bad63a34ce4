"""Whisper's fast tokenizer keeps `language` and `task`, and goes on with the prefix of its file.

From 4.54 WhisperProcessor loads that tokenizer in place of the slow one, which follows them.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span

_ID = "whisper-language"


def _set_prefix(call: Call) -> Edit | None:
    tokenizer = call.instance
    if not (tokenizer.language or tokenizer.task or tokenizer.predict_timestamps):
        return None
    try:
        prefix = tokenizer.prefix_tokens
    except ValueError:  # an unknown language, which the user may go on to add
        return None
    if None in tokenizer.convert_ids_to_tokens(prefix) or tokenizer.encode("")[: len(prefix)] == prefix:
        return None
    was, now = "Whisper's tokenizer left the language or the task out of the labels", "they now begin with them"
    return Edit(CONTRADICTS, was, now, action=tokenizer.set_prefix_tokens)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="Whisper's fast tokenizer leaves the language and the task out of the labels.",
    symptom="No message is printed. The fine-tuned model transcribes badly once it is told the language.",
    remedy="The labels begin with the tokens that you asked for, as with the slow tokenizer and from 5.0.",
    upstream=source("transformers", "4.57.6", "models/whisper/tokenization_whisper_fast.py"),
    affects=({"transformers": Span("4.38.0", "5.0.0")},),
    hooks=(
        gate.after("transformers.models.whisper.tokenization_whisper_fast:WhisperTokenizerFast.__init__", _set_prefix),
    ),
    changes_numbers=True,
    only_if="you give Whisper's processor or tokenizer a language or a task",
    bites_if=[["whisper"]],
)
