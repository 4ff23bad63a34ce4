"""Gives a tokenizer that its class has rebuilt the parts of the file that it was made from."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

# Text on which the usual ways of splitting disagree. It only decides whether the user is told.
_SAMPLE = "Hello world, I'LL say it's 1234567.89 (camelCase)!\n\n1. def f(x):\n\treturn  x  # café ½ 你好, the end. "
_TEXT_PARTS = ("normalizer", "pre_tokenizer")
_PARTS = (*_TEXT_PARTS, "post_processor", "decoder")
_KEY, _LARGE = re.compile(r'[\s{,]*"([^"]*)"\s*:\s*'), ("vocab", "merges")
_FIELDS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
# Puts a space before a text that has none, and does nothing else.
_PREFIX = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
Json = dict[str, Any]
# Early files, such as GPT-2's and BERT's, name no type of model. An option that only one type has tells it.
_UNTYPED: dict[str, Json] = {
    "dropout": {"type": "BPE", "fuse_unk": False, "byte_fallback": False, "ignore_merges": False},
    "max_input_chars_per_word": {"type": "WordPiece"},
    "unk_id": {"type": "Unigram"},
}


class Wishes(NamedTuple):
    """What wins over the file: the options of the call and of tokenizer_config.json, and the parts that they shape."""

    called: Json
    configured: Json
    kept: Collection[str]


def _outline(path: str) -> Json:
    """The file without its vocabulary, which comes last as tokenizers writes it. Parsing that would slow each load."""
    text, decoder, at = Path(path).read_text(encoding="utf-8"), json.JSONDecoder(), 0
    outline: Json = {}
    holder = outline
    while key := _KEY.match(text, at):
        if key[1] == "model" and holder is outline:
            holder, at = outline.setdefault("model", {}), key.end()
        elif key[1] in _LARGE:
            break
        else:
            holder[key[1]], at = decoder.raw_decode(text, key.end())
    untyped = next((model for option, model in _UNTYPED.items() if option in holder), None)
    if not outline.keys() >= {*_PARTS, "model"} or not ("type" in holder or untyped):
        return dict(json.loads(Tokenizer.from_file(path).to_str()))
    if untyped and "type" not in holder:
        parts = _without_model(outline)
        outline = {name: _described(getattr(parts, name)) for name in _PARTS} | {"model": {**untyped, **holder}}
    if outline["model"]["type"] == "Unigram":
        outline["model"]["byte_fallback"] = bool(re.search(r'"byte_fallback"\s*:\s*true', text[-100:]))
    return outline


def _without_model(outline: Json) -> Any:
    empty = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    return Tokenizer.from_str(json.dumps({**{name: outline[name] for name in _PARTS}, "model": empty}))


def _described(part: Any) -> Json | None:
    return None if part is None else json.loads(part.__getstate__())


def _steps(described: Json | None) -> list[Json]:
    if not described or described["type"] != "Sequence":
        return [described] if described else []
    return [
        step for inner in described.get("pretokenizers") or described.get("normalizers") or () for step in _steps(inner)
    ]


def _of_kind(kind: str, described: Json | None) -> list[Json]:
    return [step for step in _steps(described) if step["type"] == kind]


def _set_prefix(outline: Json, wanted: bool) -> None:
    """Have the text begin with a space, or not."""
    steps = [step for step in _steps(outline["pre_tokenizer"]) if step != _PREFIX]
    for place, step in enumerate(list(steps)):
        if step["type"] == "Metaspace" and wanted == (step.get("prepend_scheme") == "never"):
            step.update(prepend_scheme="always" if wanted else "never", add_prefix_space=wanted)
        elif step["type"] == "ByteLevel" and step["add_prefix_space"] != wanted:
            if wanted and place:  # behind another step, its own option would put a space before every piece
                steps.insert(0, _PREFIX)
            else:
                step["add_prefix_space"] = wanted
    if steps != _steps(outline["pre_tokenizer"]):
        outline["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    if not wanted and _of_kind("Prepend", outline["normalizer"]):
        rest = [step for step in _steps(outline["normalizer"]) if step["type"] != "Prepend"]
        outline["normalizer"] = {"type": "Sequence", "normalizers": rest}


def _follow_options(outline: Json, built: Json, wishes: Wishes) -> Json:
    """Put the options into the file's parts. Returns those that the file decides, and that a save would write."""
    decided, options = {}, {**wishes.configured, **wishes.called}
    for step in _of_kind("BertNormalizer", outline["normalizer"]):
        for option, field in _FIELDS.items():
            step[field] = decided[option] = options.get(option, step.get(field))
    cased = not _of_kind("BertNormalizer", outline["normalizer"]) and not _of_kind("Lowercase", outline["normalizer"])
    if cased and wishes.called.get("do_lower_case") and _of_kind("BertNormalizer", built["normalizer"]):
        steps = [*_steps(outline["normalizer"]), {"type": "Lowercase"}]
        outline["normalizer"] = {"type": "Sequence", "normalizers": steps}
    own, filed = (_steps(parts["pre_tokenizer"]) for parts in (built, outline))
    is_same_kind = [step["type"] for step in own] == [step["type"] for step in filed]
    prefix = wishes.called.get("add_prefix_space")
    if prefix is None and is_same_kind:  # a class for words that are split already needs the space
        prefix = any(step.get("add_prefix_space") for step in own if step["type"] == "ByteLevel") or None
        prefix = prefix or wishes.configured.get("add_prefix_space")
    if (
        prefix is None
        and wishes.configured.get("add_prefix_space") is False
        and _of_kind("Prepend", outline["normalizer"])
    ):
        prefix = False
    if prefix is not None:
        _set_prefix(outline, prefix)
    elif filed and filed[-1]["type"] == "ByteLevel":
        decided["add_prefix_space"] = filed[-1]["add_prefix_space"] or _PREFIX in filed
    return decided


def _has_the_model(backend: Any, filed: Json, vocabulary: Any) -> bool:
    """Some classes change the options of the model, or rearrange the vocabulary that they are given."""
    model = backend.model
    if type(model).__name__ != filed["type"]:
        return False
    for option in filed.keys() - {"type", "dropout", *_LARGE}:
        if hasattr(model, option) and (getattr(model, option) or None) != (filed[option] or None):
            return False
    if filed["type"] == "Unigram":
        unknown = [token.id for token in model.tokenize("\U0010fffd")] if filed.get("unk_id") is not None else None
        if unknown is None or (unknown == [filed["unk_id"]]) == filed.get("byte_fallback", False):
            return False
    if not isinstance(vocabulary, (dict, list)) or len(vocabulary) != backend.get_vocab_size(with_added_tokens=False):
        return False
    entries = (
        vocabulary.items() if isinstance(vocabulary, dict) else ((entry[0], at) for at, entry in enumerate(vocabulary))
    )
    return all(model.id_to_token(at) == token for token, at in islice(entries, 256))


def _with_the_model(backend: Any, path: str) -> Any:
    whole = Tokenizer.from_file(path)
    whole.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    whole.encode_special_tokens = backend.encode_special_tokens
    if getattr(backend.model, "dropout", None) and hasattr(whole.model, "dropout"):
        whole.model.dropout = backend.model.dropout
    return whole


def _ids(backend: Any) -> object:
    with suppress(Exception):  # the wrong pipeline may not even have a token for the unknown
        return [(encoding.ids, encoding.type_ids) for encoding in (backend.encode(_SAMPLE), backend.encode("a", "b"))]
    return None


def restored(tokenizer: Any, path: str, vocabulary: Any, wishes: Wishes) -> tuple[list[tuple[Any, str, Any]], bool]:
    """The assignments that make a tokenizer follow its file, and whether the sample's ids differ by them."""
    backend = tokenizer._tokenizer
    try:
        built = {name: _described(getattr(backend, name)) for name in _PARTS}
    except Exception:  # one that is written in Python cannot be in a file, so the class has to supply it
        return [], False
    outline = _outline(path)
    decided = _follow_options(outline, built, wishes)
    has_model = _has_the_model(backend, outline["model"], vocabulary)
    filed = _without_model(outline)
    is_alike = has_model and bool(_of_kind("ByteLevel", built["pre_tokenizer"])) == bool(
        _of_kind("ByteLevel", outline["pre_tokenizer"])
    )
    # An option of the class can shape only the kind of pipeline that the class is for.
    kept = {name for name in wishes.kept if is_alike or name == "post_processor"}
    kept |= {"decoder"} if is_alike and (filed.decoder is None or "pre_tokenizer" in kept) else set()
    parts = {name: getattr(backend if name in kept else filed, name) for name in _PARTS}
    if has_model and all(_described(parts[name]) == built[name] for name in _PARTS):
        return [], False
    new = Tokenizer(backend.model) if has_model else _with_the_model(backend, path)  # the first only tries the sample
    new.enable_padding(**backend.padding) if backend.padding else new.no_padding()
    new.enable_truncation(**backend.truncation) if backend.truncation else new.no_truncation()
    for name, part in parts.items():
        setattr(new, name, part)
    ids, new.post_processor = _ids(new), backend.post_processor
    if _ids(new) == ids:  # the class's may have an option for the offsets
        parts["post_processor"] = backend.post_processor
    target = backend if has_model else new
    assignments = [(tokenizer, "_tokenizer", target), *((target, name, part) for name, part in parts.items())]
    for option in decided.keys() & tokenizer.init_kwargs.keys() | decided.keys() & vars(tokenizer).keys():
        assignments += [(vars(tokenizer), option, decided[option]), (tokenizer.init_kwargs, option, decided[option])]
    return assignments, _ids(backend) != ids
