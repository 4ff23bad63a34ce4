"""From datasets 4.0 `dataset["text"]` is a lazy `Column`, and tokenizers take only lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import OLD_CODE, Fix
from compatfix.core.versions import Span

_ID = "column-of-texts"
_TEXTS = ("text", "text_pair", "text_target", "text_pair_target")


def _listed(texts: object) -> object:
    if isinstance(texts, (str, list, tuple, bytes)) or not isinstance(texts, Sequence):
        return texts
    messages.helped(_ID, RAISES)
    return list(texts)


def _encode(stock: Callable[..., Any], tokenizer: object, /, *args: Any, **kwargs: Any) -> Any:
    kwargs.update({name: _listed(kwargs[name]) for name in _TEXTS if name in kwargs})
    return stock(tokenizer, *map(_listed, args[: len(_TEXTS)]), *args[len(_TEXTS) :], **kwargs)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A tokenizer refuses a column of a dataset.",
    symptom=(
        "ValueError: text input must be of type `str` (single example), `list[str]` (batch or single pretokenized "
        "example)"
    ),
    remedy="The column is read as a list, which it was before datasets 4.0.",
    upstream="https://github.com/huggingface/datasets/releases/tag/4.0.0",
    affects=({"transformers": Span("4.38.0")},),
    hooks=(gate.around("transformers.tokenization_utils_base:PreTrainedTokenizerBase.__call__", _encode),),
    kind=OLD_CODE,
    errors=["text input must be of type str"],
    bites_if=[["always"]],
)
