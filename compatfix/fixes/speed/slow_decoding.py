"""Before 4.51, `decode` asks of every id in a list whether it is a tensor of any of five frameworks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span


def _to_python(to_py_obj: Callable[[Any], Any], /, obj: Any) -> Any:
    if type(obj) in (list, tuple) and set(map(type, obj)) == {int}:
        messages.helped(FIX.id, SAME_RESULT)
        return list(obj)
    return to_py_obj(obj)


FIX = Fix(
    id="slow-decoding",
    severity="waste",
    summary="decode() and batch_decode() test every id in a list for being a tensor.",
    symptom="No message is printed. Decoding lists of ids takes several times as long as decoding a tensor of them.",
    remedy="A list of plain integers goes straight to the tokenizer, as from 4.51.",
    upstream=source("transformers", "4.50.3", "utils/generic.py"),
    affects=({"transformers": Span("4.38.0", "4.51.0")},),
    only_if="you decode lists of ids",
    bites_if=[["decoded-lists"]],
    hooks=(gate.around("transformers.tokenization_utils_base:to_py_obj", _to_python, takes=("obj",)),),
)
