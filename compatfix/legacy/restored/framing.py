"""The methods by which a fast tokenizer of transformers 4 put special tokens around ids.

The frame is read from the tokenizer's own post-processor. Truncating and padding are upstream's, for Python tokenizers.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

Ids = Sequence[int]


def _framed(tokenizer: Any, first: Ids, second: Ids | None) -> Iterator[tuple[int, int, int]]:
    """Each token, with its type and whether it is special."""
    tokens = sys.modules["tokenizers"]
    probe = tokens.Tokenizer(tokens.models.WordLevel({"a": 0}, unk_token="a"))
    probe.post_processor = tokenizer.backend_tokenizer.post_processor
    encoding, parts = probe.encode("a", None if second is None else "a"), iter((first, second or ()))
    for token, kind, is_special in zip(encoding.ids, encoding.type_ids, encoding.special_tokens_mask):
        yield from ((each, kind, is_special) for each in ([token] if is_special else next(parts)))


def build_inputs_with_special_tokens(self: Any, token_ids_0: Ids, token_ids_1: Ids | None = None) -> list[int]:
    """The ids of one sequence or a pair, as the model takes them."""
    return [token for token, _, _ in _framed(self, token_ids_0, token_ids_1)]


def create_token_type_ids_from_sequences(self: Any, token_ids_0: Ids, token_ids_1: Ids | None = None) -> list[int]:
    """Which of the two sequences each of those ids belongs to."""
    return [kind for _, kind, _ in _framed(self, token_ids_0, token_ids_1)]


def special_tokens_mask(
    stock: Callable[..., list[int]],
    self: Any,
    /,
    token_ids_0: Ids,
    token_ids_1: Ids | None = None,
    already_has_special_tokens: bool = False,
) -> list[int]:
    """Wraps `get_special_tokens_mask`, which a fast tokenizer now has only for ids with their special tokens."""
    if already_has_special_tokens or not hasattr(self, "backend_tokenizer"):
        return stock(self, token_ids_0, token_ids_1, already_has_special_tokens)
    return [is_special for _, _, is_special in _framed(self, token_ids_0, token_ids_1)]


def _borrowed(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(sys.modules["transformers"].PythonBackend, name)(self, *args, **kwargs)

    method.__name__ = name
    return method


prepare_for_model, truncate_sequences = _borrowed("prepare_for_model"), _borrowed("truncate_sequences")
