"""In transformers 5 LayoutLMTokenizer is only another name of BertTokenizer. Code asks `isinstance` whether its model
needs bounding boxes, and now hears yes for every BERT.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from types import ModuleType
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import CONTRADICTS
from compatfix.core.fix import OLD_CODE, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_ID = "layoutlm-tokenizer"
_NAME = "LayoutLMTokenizer"


@lru_cache(maxsize=16)
def _may_be_layoutlm(source: str) -> bool:
    from transformers import PretrainedConfig

    with suppress(OSError, ValueError):
        config = PretrainedConfig.get_config_dict(source, local_files_only=True)[0] if source else {"model_type": ""}
        return str(config.get("model_type", "layoutlm")).startswith("layoutlm")
    return True


def _patch(patcher: Patcher, transformers: ModuleType) -> None:
    @cache
    def subclass(bert: type) -> type:
        """A pickle of it loads as a BertTokenizer without compatfix."""

        class Kind(type(bert)):  # type: ignore[misc]
            def __instancecheck__(cls, tokenizer: Any) -> bool:
                """AutoTokenizer gives a LayoutLM a BertTokenizer, so the model beside it decides."""
                is_bert = isinstance(tokenizer, bert) and cls is subclass(bert)
                return type.__instancecheck__(cls, tokenizer) or (is_bert and _may_be_layoutlm(tokenizer.name_or_path))

        messages.helped(_ID, CONTRADICTS)
        return Kind(_NAME, (bert,), {"__module__": "transformers"})

    def look_up(stock: Callable[..., Any], module: ModuleType, /, name: str) -> Any:
        found = stock(module, name)
        if name.removesuffix("Fast") != _NAME or module.__name__ != "transformers" or found.__name__ == _NAME:
            return found
        for spelling in (_NAME, f"{_NAME}Fast"):  # upstream has cached its answer, perhaps under both
            patcher.set(vars(module), spelling, subclass(found))
        return subclass(found)

    patcher.wrap(type(transformers), "__getattr__", look_up, traced=True)


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="Every BertTokenizer counts as a LayoutLMTokenizer.",
    symptom="flair's \"The embedding requires the ocr 'bbox' set as metadata on all tokens\".",
    remedy="LayoutLMTokenizer is a class of its own again.",
    upstream=source("transformers", "5.0.0", "models/auto/tokenization_auto.py"),
    affects=({"transformers": Span("5.0.0")},),
    hooks=(Hook("transformers", _patch),),
    kind=OLD_CODE,
    errors=["requires the ocr bbox set as metadata"],
    bites_if=[["old-code"]],
)
