"""A tokenizer class of transformers 5 takes `vocab`. Without it, it knows only its special tokens, and does not say so.

`vocab_file` and the other keywords of transformers 4 are accepted, and never read.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from compatfix.core import functions, gate, messages
from compatfix.core.calls import CONTRADICTS, Call, Edit, keywords_instead
from compatfix.core.fix import Fix, Hook, source
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.errors import NoVocabularyError
from compatfix.files import loading

_ID = "tokenizer-vocabulary"
_BACKEND = "transformers.tokenization_utils_tokenizers"
_refuse_later: ContextVar[Callable[[Any, str], None] | None] = ContextVar("refuse_later", default=None)
_empty: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # each with its error's message
_FILES = ("vocab_file", "merges_file")


def _read_files(call: Call) -> Edit | None:
    """By upstream's own conversion, as in `from_pretrained`."""
    files = {name: os.fspath(call.kwargs[name]) for name in _FILES if call.kwargs.get(name)}
    has_source = any(call[name] is not None for name in ("vocab", "tokenizer_object", "tokenizer_file", "gguf_file"))
    if "vocab_file" not in files or has_source or len(call.args) > 1:
        return None
    if absent := [path for path in files.values() if not os.path.isfile(path)]:
        raise NoVocabularyError(f"{type(call.instance).__name__} cannot find its vocabulary: no file {absent[0]}")
    return keywords_instead(call, type(call.instance).convert_to_native_format(**{**call.kwargs, **files}))


def _note_files(call: Call) -> None:
    """Whether `from_pretrained` has found any file with a vocabulary, which may well be empty."""
    if load := loading.current():
        found = {**call["resolved_vocab_files"], **call.kwargs}
        load.notes[_ID] = any(found.get(name) for name in (*call.instance.vocab_files_names, "tokenizer_file", "vocab"))


def _refuse_if_empty(load: loading.Load) -> None:
    tokenizer = load.result
    backend: Any = getattr(tokenizer, "_tokenizer", None)
    if not type(tokenizer).__module__.startswith("transformers.") or not hasattr(backend, "get_vocab_size"):
        return
    needed = [name for name in tokenizer.vocab_files_names.values() if name != "tokenizer_config.json"]
    if not needed or backend.get_vocab_size(with_added_tokens=False) > 2000:
        return
    words = backend.get_vocab().keys() - tokenizer.get_added_vocab().keys()
    if not load.notes.get(_ID) and all(re.fullmatch(r"<.*>|\[.*\]|▁", word) for word in words):
        messages.helped(_ID, CONTRADICTS)
        files = ", ".join(sorted({*needed, "tokenizer.json"}))
        error = NoVocabularyError(
            f"{load['pretrained_model_name_or_path']} has none of {files}, so {type(tokenizer).__name__} would know no "
            "word. Save the tokenizer there, or load it from the model that this one was trained from."
        )
        if (refuse_later := _refuse_later.get()) is None:
            raise error
        refuse_later(tokenizer, str(error))


def _patch_owner(class_name: str, method: str, patcher: Patcher, module: ModuleType) -> None:
    """A processor may be loaded for its audio, and TRL's data may have its ids. Their tokenizer raises when used."""

    @cache
    def watch_encoding() -> None:
        patcher.wrap(sys.modules[_BACKEND].TokenizersBackend, "_encode_plus", _encode)

    def refuse_later(tokenizer: Any, message: str) -> None:
        watch_encoding()
        _empty[tokenizer] = message

    def load(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = _refuse_later.set(refuse_later)
        try:
            return stock(*args, **kwargs)
        finally:
            _refuse_later.reset(token)

    patcher.wrap(getattr(module, class_name), method, load)


def _encode(stock: Callable[..., Any], tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tokenizer in _empty:
        raise NoVocabularyError(_empty[tokenizer])
    return stock(tokenizer, *args, **kwargs)


def _patch(patcher: Patcher, module: ModuleType) -> None:
    def adapt(cls: Any) -> None:
        if (
            cls.__module__.startswith("transformers.")
            and "__init__" in vars(cls)
            and functions.takes_any_keyword(cls.__init__)
        ):
            patcher.wrap(cls, "__init__", gate.reading_before(patcher, _read_files))
        for subclass in cls.__subclasses__():
            adapt(subclass)

    patcher.on_subclass(module.TokenizersBackend, adapt)
    for cls in module.TokenizersBackend.__subclasses__():
        adapt(cls)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A tokenizer without a vocabulary loads, and maps every word to the unknown token.",
    symptom="No message is printed. Every text becomes [UNK], or no token at all.",
    remedy=(
        "A vocab_file or merges_file that you pass is read. A folder without a vocabulary raises NoVocabularyError."
    ),
    upstream=source("transformers", "5.0.0", "tokenization_utils_tokenizers.py"),
    affects=({"transformers": Span("5.0.0")},),
    hooks=(
        Hook(_BACKEND, _patch),
        Hook("transformers.processing_utils", partial(_patch_owner, "ProcessorMixin", "from_pretrained")),
        Hook("transformers.models.auto.processing_auto", partial(_patch_owner, "AutoProcessor", "from_pretrained")),
        Hook("trl.trainer.sft_trainer", partial(_patch_owner, "SFTTrainer", "__init__")),
        Hook("trl.trainer.reward_trainer", partial(_patch_owner, "RewardTrainer", "__init__")),
        gate.before("transformers.tokenization_utils_base:PreTrainedTokenizerBase._from_pretrained", _note_files),
        *loading.AFTER.add(_refuse_if_empty, loading.TOKENIZER),
    ),
    changes_numbers=True,
    only_if="you pass vocab_file to a tokenizer's class, or load a folder that has no tokenizer",
    bites_if=[["no-vocabulary"]],
)
