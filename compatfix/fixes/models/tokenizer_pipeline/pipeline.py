"""Compares a `tokenizers.Tokenizer` with the file that it was made from."""

from __future__ import annotations

import contextlib
import json
import mmap
import re
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

# Text on which the usual ways of splitting disagree.
_SAMPLE = "Hello world, I'LL say it's 1234567.89 (camelCase)!\n\n    def f(x):\n\treturn x  # café 你好, and the end. "
_PRE_TOKENIZER = re.compile(rb'"pre_tokenizer"\s*:\s*(?=[{n])')
# Puts a space before a text that has none, and does nothing else.
_PREFIX = {"type": "Metaspace", "replacement": " ", "prepend_scheme": "always", "split": False}
_MODEL = re.compile(rb'"model"\s*:\s*\{\s*(?:"type"\s*:\s*"(\w+)")?')


def _declared(path: str) -> tuple[str | None, Any]:
    """The file's kind of model and its pre-tokenizer. Parsing the whole vocabulary again would slow every load."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        model, start = _MODEL.search(text), _PRE_TOKENIZER.search(text)
        kind = model[1].decode() if model and model[1] else None
        part = text[start.end() : start.end() + (1 << 16)].decode(errors="ignore") if start else "null"
    return kind, json.JSONDecoder().raw_decode(part)[0]


def _flat(described: Any) -> list[dict[str, Any]]:
    if not described:
        return []
    if described["type"] == "Sequence":
        return [step for one in described["pretokenizers"] for step in _flat(one)]
    return [described]


def _steps(described: Any) -> list[tuple[str, Any]]:
    return [(step["type"], step.get("pattern")) for step in _flat(described)]


def _with_prefix(described: Any, wanted: bool) -> Any:
    """The pre-tokenizer, with or without a space before the text."""
    steps = [dict(step) for step in _flat(described) if step != _PREFIX]
    for place, step in enumerate(list(steps)):
        if step["type"] == "Metaspace" and wanted == (step.get("prepend_scheme") == "never"):
            step.update(prepend_scheme="always" if wanted else "never", add_prefix_space=wanted)
        elif step["type"] == "ByteLevel" and step["add_prefix_space"] != wanted:
            if wanted and place:  # behind another step, its own option would put a space before every piece
                steps.insert(0, _PREFIX)
            else:
                step["add_prefix_space"] = wanted
    whole = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
    made = pre_tokenizers.Sequence([])
    made.__setstate__(json.dumps(whole).encode())
    return made


def _pieces(tokenizer: Any) -> list[int]:
    """The sample's ids, apart from padding, truncation and added tokens."""
    text = tokenizer.normalizer.normalize_str(_SAMPLE) if tokenizer.normalizer else _SAMPLE
    words = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)] if tokenizer.pre_tokenizer else [text]
    return [token.id for word in words for token in tokenizer.model.tokenize(word)]


def restore(loaded: Any, path: str, add_prefix_space: bool | None, keep_normalizer: bool) -> bool:
    """Give the tokenizer the file's rules if they are of another kind and give other ids, and tell whether they do.

    The last two arguments are what the caller of `from_pretrained` asked for, which wins over the file.
    """
    try:
        built = _steps(json.loads(loaded.pre_tokenizer.__getstate__())) if loaded.pre_tokenizer else []
    except Exception:  # one that is written in Python cannot be in a file, so the class has to supply it
        return False
    kind, described = _declared(path)
    other_model = kind not in (None, type(loaded.model).__name__)
    # Among SentencePiece pipelines the class's differences are deliberate: `legacy` and `add_prefix_space`.
    byte_level = ("ByteLevel", None) in _steps(described) + built
    if not other_model and not (byte_level and _steps(described) != built):
        return False
    saved = Tokenizer.from_file(path)
    if add_prefix_space is not None and described:
        saved.pre_tokenizer = _with_prefix(described, add_prefix_space)
    if keep_normalizer and loaded.normalizer:
        saved.normalizer = loaded.normalizer
    wanted = _pieces(saved)
    with contextlib.suppress(Exception):  # the wrong pipeline may not even have a token for the unknown
        if _pieces(loaded) == wanted:
            return False
    for part in ("model", "normalizer", "pre_tokenizer", "decoder"):
        setattr(loaded, part, getattr(saved, part))
    return True
