"""`cache.crop(length)` now takes only the negative number of tokens to remove."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import ABSENT, RAISES, Call, Edit
from compatfix.core.fix import OLD_CODE, Fix, source
from compatfix.core.versions import Span


def _as_removal(call: Call) -> Edit | None:
    length = call.kwargs.get("max_length", call["tokens_to_remove"])
    if length is None or (length <= 0 and "max_length" not in call.kwargs):
        return None
    removed = length if length < 0 else min(length - call.instance.get_seq_length(), 0)
    return Edit(RAISES, arguments={"max_length": ABSENT, "tokens_to_remove": removed})


FIX = Fix(
    id="cache-crop",
    severity="crash",
    summary="A cache refuses to be cropped to a length, as code that reuses a prompt does.",
    symptom='"Calling `crop` with a positive value (`4`) is not supported".',
    remedy="The tokens after that length are removed.",
    upstream=source("transformers", "5.20.0", "cache_utils.py"),
    affects=({"transformers": Span("5.20.0")},),
    hooks=(gate.before("transformers.cache_utils:Cache.crop", _as_removal),),
    kind=OLD_CODE,
    errors=["Calling crop with a positive value", "crop() got an unexpected keyword argument max_length"],
    bites_if=[["old-code"]],
)
