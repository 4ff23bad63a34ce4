"""transformers 5 takes only the vocabulary from `tokenizer.json`, and the rest from the class that the folder names.

Many folders name the class of another family, which transformers 4 never minded.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from compatfix.core import functions, messages
from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.guard import fail_safe
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_ID = "tokenizer-pipeline"
_SOURCES = {"vocab", "merges", "tokenizer_object"}
_NOT_OF_THE_TEXT = ("add_prefix_space", "legacy", "errors", "trim_offsets", "clean_up_tokenization_spaces")


def _normalizes(cls: Any, options: dict[str, Any]) -> bool:
    """Whether the call sets an option of this class's own, such as `do_lower_case`."""
    own = options.keys() & set(functions.parameters(cls.__init__))
    return any(name not in _NOT_OF_THE_TEXT and not name.endswith(("_token", "_tokens", "_file")) for name in own)


def _with_named_tokens(files: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A token such as `image_token` under `extra_special_tokens` in the file would win over the caller's keyword."""
    given = {name: token for name, token in options.items() if name.endswith("_token")}
    if given and "extra_special_tokens" not in options and (file := files.get("tokenizer_config_file")):
        named = json.loads(Path(file).read_bytes()).get("extra_special_tokens")
        if isinstance(named, dict) and (lost := {name: given[name] for name in named if given.get(name)}):
            return {**options, "extra_special_tokens": {**named, **lost}}
    return options


def _load(stock: Any, cls: type, /, resolved_vocab_files: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    files = resolved_vocab_files
    path = kwargs.get("tokenizer_file") or files.get("tokenizer_file")
    with fail_safe(_ID):
        kwargs = _with_named_tokens(files, kwargs)
    tokenizer = stock(cls, files, *args, **kwargs)
    # A user's class means the pipeline that it builds, and `fix_mistral_regex` asks for another than the file's.
    rebuilt = cls.__module__.startswith("transformers.models.") and hasattr(tokenizer, "backend_tokenizer")
    rebuilt = rebuilt and not _SOURCES & kwargs.keys()
    if rebuilt and path and os.path.isfile(path) and not tokenizer.init_kwargs.get("fix_mistral_regex"):
        from compatfix.fixes.models.tokenizer_pipeline import pipeline

        with fail_safe(_ID):
            if pipeline.restore(
                tokenizer.backend_tokenizer, path, kwargs.get("add_prefix_space"), _normalizes(cls, kwargs)
            ):
                was = f"{cls.__name__} gave other ids than its tokenizer.json"
                messages.acted(_ID, was, "the file's rules are now used")
    return tokenizer


def _patch(patcher: Patcher, base: Any) -> None:
    patcher.wrap(base.PreTrainedTokenizerBase, "_from_pretrained", _load, takes=("resolved_vocab_files",))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A tokenizer loads with other rules than its tokenizer.json, and gives other ids.",
    symptom='No message is printed. Spaces vanish ("helloworld"), or words are split into characters.',
    remedy="Where the file has another kind of model or byte-level splitting, and the ids differ, its rules are used.",
    upstream=issue(45488),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["foreign-tokenizer"]],
    hooks=(Hook("transformers.tokenization_utils_base", _patch),),
    changes_numbers=True,
    only_if="a tokenizer's folder names the class of another family, as DeepSeek's, Granite's and CamemBERTv2's do",
)
