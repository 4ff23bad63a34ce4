"""Tokenizers that ship as Python code. The mechanism is in `legacy/tokenizers.py`."""

from __future__ import annotations

from typing import Any

from compatfix.core.fix import OLD_CODE, Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span, loaded_in
from compatfix.files import saving

_ID = "old-tokenizer-classes"


def _patch(patcher: Patcher, module: Any) -> None:
    from compatfix.legacy import tokenizers

    tokenizers.install(patcher, module.PreTrainedTokenizer)


def _patch_before_5(patcher: Patcher, module: Any) -> None:
    if not loaded_in("transformers", Span("5.0.0")):  # where this name is an alias of another module
        _patch(patcher, module)


def _patch_flags(patcher: Patcher, module: Any) -> None:
    from compatfix.legacy import tokenizers

    tokenizers.install_flags(patcher, module.TokenizersBackend)


def _save_settings(save: saving.Save) -> None:
    from compatfix.legacy import tokenizers

    prefix = save["filename_prefix"]
    tokenizers.save_settings(save.saved, save.folder / "-".join(filter(None, [prefix, "tokenizer_config.json"])))


FIX = Fix(
    id=_ID,
    severity="crash",
    summary="A remote-code tokenizer crashes when it is created or pads a batch, and from 5.0 gives different outputs.",
    symptom="\"_pad() got an unexpected keyword argument 'padding_side'\", or \"'BaichuanTokenizer' object has no "
    "attribute 'sp_model'\".",
    errors=["_pad() got an unexpected keyword argument padding_side", "has no attribute sp_model"],
    remedy="The tokenizer loads, pads, decodes and saves as in the release that it was written for.",
    upstream=source("transformers", "4.45.0", "tokenization_utils_base.py"),
    affects=({"transformers": Span("4.34.0")},),
    bites_if=[["old-code"]],
    hooks=(
        *saving.FILES.add(_save_settings, saving.TOKENIZER),
        Hook("transformers.tokenization_utils", _patch_before_5),
        Hook("transformers.tokenization_python", _patch),
        Hook("transformers.tokenization_utils_tokenizers", _patch_flags),
    ),
    kind=OLD_CODE,
)
