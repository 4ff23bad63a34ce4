"""Before 0.23.2, the tokenizers library copies the whole vocabulary to count it with its added tokens.

Upstream's count is kept for as long as everything that it depends on stays the same. That is checked at each call,
since the backend can be changed directly. Nothing is stored on the tokenizer, so its pickle and hash do not change.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from compatfix.core import messages
from compatfix.core.calls import SAME_RESULT
from compatfix.core.fix import Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span

_CHECK_COST = 16  # checking one added token takes as long as copying up to this many entries of the vocabulary


class _Count(NamedTuple):
    owner: weakref.ref[Any]  # its callback drops this entry
    state: tuple[Any, ...] | None  # None where checking it would take longer than counting
    length: int


def _state(backend: Any) -> tuple[Any, ...]:
    """The model, its size, and each added token with its id in the model, where it would not count a second time."""
    model = backend.model
    added = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
    in_model = {content: model.token_to_id(content) for content in added}
    return backend, type(model), backend.get_vocab_size(with_added_tokens=False), added, in_model


def _patch(patcher: Patcher, tokenizer_class: type) -> None:
    counts: dict[int, _Count] = {}  # by id, since a subclass may not be hashable

    def length(stock: Callable[[Any], int], tokenizer: Any, /) -> int:
        backend, key = tokenizer._tokenizer, id(tokenizer)
        kept = counts.get(key)
        if type(backend) is not sys.modules["tokenizers"].Tokenizer or (kept and kept.state is None):
            return stock(tokenizer)
        state = _state(backend)
        if not kept or kept.state != state:
            counted = stock(tokenizer)
            owner = weakref.ref(tokenizer, lambda _: counts.pop(key, None))
            kept = counts[key] = _Count(owner, state if len(state[-1]) * _CHECK_COST < counted else None, counted)
        else:
            messages.helped(FIX.id, SAME_RESULT)
        return kept.length

    patcher.wrap(tokenizer_class, "__len__", length, traced=True)


def _patch_4(patcher: Patcher, module: ModuleType) -> None:
    if "PreTrainedTokenizerFast" in vars(module) and "TokenizersBackend" not in vars(
        module
    ):  # from 5.0, this module is an alias of the other
        _patch(patcher, module.PreTrainedTokenizerFast)


def _patch_5(patcher: Patcher, module: ModuleType) -> None:
    _patch(patcher, module.TokenizersBackend)


FIX = Fix(
    id="tokenizer-length",
    severity="waste",
    summary="len(tokenizer) copies the whole vocabulary at every call.",
    symptom="No message is printed. Each call takes milliseconds, and so does `if tokenizer:`. The collator for masked "
    "language modeling makes one for every batch.",
    remedy="The vocabulary is counted again only when it has changed.",
    upstream="https://github.com/huggingface/tokenizers/pull/2074",
    affects=({"transformers": Span("4.38.0", "5.16.0")},),  # these require a release of tokenizers before 0.23.1
    only_if="len(tokenizer) is called for each example or batch",
    bites_if=[["tokenizer-counted"]],
    hooks=(
        Hook("transformers.tokenization_utils_base", lambda patcher, module: None),  # every release has this one
        Hook("transformers.tokenization_utils_fast", _patch_4),
        Hook("transformers.tokenization_utils_tokenizers", _patch_5),
    ),
)
