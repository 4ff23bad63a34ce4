"""The files that repeat the vocabulary of tokenizer.json, for slow tokenizers and converters."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from compatfix.files.formats.json_files import Json

_PIECES, _TEXT, _TYPE, _NORMAL = 1, 1, 3, 1  # numbers from sentencepiece_model.proto
_FIRST_ORDINARY, _SAMPLES, _BETWEEN = 4, 64, 12  # converters move the first pieces; bytes from one text to the next
_FIXED_SIZES = {1: 8, 5: 4}  # in bytes, by protobuf's wire type


def texts(rules: Json) -> dict[str, str]:
    """The files that can be made exactly from a tokenizer.json, by name."""
    model = rules["model"]
    if model.get("type") == "BPE":
        pairs = [one if isinstance(one, str) else " ".join(one) for one in model["merges"]]
        return {
            "vocab.json": json.dumps(model["vocab"], ensure_ascii=False),
            "merges.txt": "\n".join(["#version: 0.2", *pairs, ""]),
        }
    if model.get("type") == "WordPiece" and sorted(model["vocab"].values()) == list(range(len(model["vocab"]))):
        return {"vocab.txt": "".join(f"{token}\n" for token in sorted(model["vocab"], key=model["vocab"].get))}
    return {}


def belongs_to(rules: bytes, name: str, content: bytes) -> bool:
    """Whether a file is shown to hold the vocabulary of this tokenizer.json. A damaged one is not."""
    try:
        if name.endswith(".model"):
            return _has_the_pieces(json.loads(rules), content)
        made = texts(json.loads(rules))[name]
        return bool(json.loads(content) == json.loads(made)) if name.endswith(".json") else content == made.encode()
    except (LookupError, TypeError, ValueError, AttributeError):
        return False


def has_pieces_of(tokenizer: Any, model: bytes) -> bool:
    """Whether a SentencePiece model has a sample of a `tokenizers.Tokenizer`'s pieces, in pairs and in order.

    It takes a millisecond where `belongs_to` takes a second, and may only decide whether to add a file.
    """
    size, added, start = tokenizer.get_vocab_size(False), tokenizer.get_added_tokens_decoder(), 0
    sampled = [
        at for at in range(_FIRST_ORDINARY, size - 1, size // _SAMPLES + 1) if added.keys().isdisjoint((at, at + 1))
    ]
    for at in sampled:
        first, second = (b"\n%c%s" % (len(text), text) for text in map(_short_piece, (tokenizer,) * 2, (at, at + 1)))
        start = model.find(first, start)
        if start < 0 or second not in model[start + len(first) : start + len(first) + len(second) + _BETWEEN]:
            return False
    return bool(sampled)


def _short_piece(tokenizer: Any, index: int) -> bytes:
    return str(tokenizer.id_to_token(index)).encode()[:255]


def _has_the_pieces(rules: Json, model: bytes) -> bool:
    """The ordinary pieces must be the same, in order. Converters move and rename the control and byte pieces."""
    pieces = [dict(_fields(value)) for number, value in _fields(model) if number == _PIECES]
    ordinary = [piece[_TEXT].decode() for piece in pieces if piece.get(_TYPE, bytes([_NORMAL])) == bytes([_NORMAL])]
    vocab, known = rules["model"]["vocab"], set(ordinary)
    tokens = sorted(vocab, key=vocab.__getitem__) if isinstance(vocab, dict) else [token for token, _ in vocab]
    others = set(tokens) - known - {one["content"] for one in rules["added_tokens"]}
    is_in_order = [one for one in tokens if one in known] == ordinary
    return bool(ordinary) and is_in_order and len(others) <= len(pieces) - len(ordinary)


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """The number and the bytes of each field. transformers requires neither protobuf nor sentencepiece."""
    at = 0
    while at < len(message):
        tag, start = _varint(message, at)
        if tag & 7 == 0:
            at = _varint(message, start)[1]
        elif tag & 7 == 2:
            size, start = _varint(message, start)
            at = start + size
        else:
            at = start + _FIXED_SIZES[tag & 7]
        yield tag >> 3, message[start:at]


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while message[at] & 0x80:
        value, shift, at = value | (message[at] & 0x7F) << shift, shift + 7, at + 1
    return value | message[at] << shift, at + 1
