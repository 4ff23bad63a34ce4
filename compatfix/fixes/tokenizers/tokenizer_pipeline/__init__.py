"""transformers 5 takes only the vocabulary from `tokenizer.json`, and the rest from the class that the folder names.

So it drops whatever the file has beyond the class's usual pipeline. transformers 4 loaded the whole file.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from compatfix.core import functions, gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix, Hook, issue
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_ID = "tokenizer-pipeline"
_SOURCES = {"vocab", "merges", "tokenizer_object"}
_NOT_OF_THE_TEXT = ("add_prefix_space", "legacy", "errors", "trim_offsets", "clean_up_tokenization_spaces")


_IN_THE_FILE = ("add_prefix_space", "do_lower_case", "strip_accents", "tokenize_chinese_chars")
_FRAMING = {f"{end}_token" for end in ("bos", "eos", "cls", "sep", "add_bos", "add_eos")}
_BY_LANGUAGE = ("set_src_lang_special_tokens", "set_prefix_tokens")  # such a class makes its post-processor as it goes
_vocabularies: ContextVar[list[object] | None] = ContextVar("vocabularies", default=None)


def _kept(tokenizer: Any, options: dict[str, Any]) -> set[str]:
    """The parts that the call's own options have shaped, in a way that only the class knows."""
    own = {name for name in functions.parameters(type(tokenizer).__init__) if options.get(name) is not None}
    shaping = {name for name in own if not name.endswith(("_token", "_tokens", "_file"))} - {*_NOT_OF_THE_TEXT}
    is_bert = type(tokenizer._tokenizer.normalizer).__name__ == "BertNormalizer"
    kept = {"normalizer", "pre_tokenizer"} if shaping - set(_IN_THE_FILE if is_bert else _IN_THE_FILE[:1]) else set()
    is_framed = _FRAMING & options.keys() or any(hasattr(type(tokenizer), name) for name in _BY_LANGUAGE)
    return kept | ({"post_processor"} if is_framed else set())


def _note_vocabulary(call: Call) -> None:
    """After upstream has read the file."""
    if (noted := _vocabularies.get()) is not None:
        noted.append(call.result.get("vocab"))


def _follow_the_file(path: str, configured: dict[str, Any], vocabulary: object, call: Call) -> Edit | None:
    from compatfix.fixes.tokenizers.tokenizer_pipeline import pipeline

    tokenizer, options = call.result, call.kwargs
    wishes = pipeline.Wishes(options, configured, _kept(tokenizer, options))
    assignments, differs = pipeline.restored(tokenizer, path, vocabulary, wishes)
    if not assignments:
        return None
    was = f"{type(tokenizer).__name__} gave other ids than its tokenizer.json" if differs else ""
    refresh = partial(assignments[0][2].add_tokens, [])  # added tokens are found by their normalized form
    return Edit(CONTRADICTS, was, "the file's rules are now used", assign=assignments, action=refresh)


def _load(patcher: Patcher, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call, noted = Call(stock, args, kwargs), list[object]()
    files, cls = dict(call["resolved_vocab_files"]), call.instance
    path, file = kwargs.get("tokenizer_file") or files.get("tokenizer_file"), files.get("tokenizer_config_file")
    configured = json.loads(Path(file).read_bytes()) if file else {}
    # A token such as `image_token` under `extra_special_tokens` in the file would win over the caller's keyword.
    named = named if isinstance(named := configured.get("extra_special_tokens"), dict) else {}
    if lost := {name: kwargs[name] for name in named if name.endswith("_token") and kwargs.get(name)}:
        kwargs.setdefault("extra_special_tokens", {**named, **lost})
    with call.cleanup:
        call.cleanup.callback(_vocabularies.reset, _vocabularies.set(noted))
        call.result = call.run()
    # A user's class means the pipeline that it builds, and `fix_mistral_regex` asks for another than the file's.
    is_rebuilt = cls.__module__.startswith("transformers.models.") and noted and noted[0] is not None
    if (
        is_rebuilt
        and not _SOURCES & kwargs.keys()
        and os.path.isfile(path or "")
        and not call.result.init_kwargs.get("fix_mistral_regex")
    ):
        gate.dispatch(patcher, partial(_follow_the_file, str(path), configured, noted[0]), call)
    return call.result


def _patch(patcher: Patcher, base: ModuleType) -> None:
    patcher.wrap(
        base.PreTrainedTokenizerBase, "_from_pretrained", partial(_load, patcher), takes=("resolved_vocab_files",)
    )


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A tokenizer loads with other rules than its tokenizer.json, and gives other ids.",
    symptom='No message is printed. Spaces vanish ("helloworld"), or words are split into characters.',
    remedy="Every part of the file is used, unless an argument or an option in tokenizer_config.json says otherwise.",
    upstream=issue(45488),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["foreign-tokenizer"]],
    hooks=(
        Hook("transformers.tokenization_utils_base", _patch),
        gate.after(
            "transformers.tokenization_utils_tokenizers:TokenizersBackend.convert_to_native_format", _note_vocabulary
        ),
    ),
    changes_numbers=True,
    only_if="a tokenizer.json differs from its class's usual rules, as SmolLM2's, flan-t5's and DeepSeek's do",
)
