"""SQuAD's examples, cut into the overlapping windows that a question-answering model reads."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Any

from compatfix.errors import OldArgumentError

_NO_TOKEN = 2**31 - 1
_tokenizer: Any = None  # the old interface sets it once for each worker process


@dataclass(eq=False)
class SquadExample:
    """A question and its context. The answer's positions count words."""

    qas_id: Any
    question_text: str
    context_text: str
    answer_text: str | None
    start_position_character: int | None
    title: str | None
    answers: list[Any] = field(default_factory=list)
    is_impossible: bool = False

    def __post_init__(self) -> None:
        words = list(re.finditer("[^ \t\r\n\u202f]+", self.context_text))
        starts = [word.start() for word in words]
        self.doc_tokens = [word[0] for word in words]
        self.char_to_word_offset = [bisect_right(starts, place) - 1 for place in range(len(self.context_text))]
        self.start_position = self.end_position = 0
        if (first := self.start_position_character) is not None and not self.is_impossible:
            last = min(first + len(self.answer_text or ""), len(self.context_text)) - 1
            self.start_position, self.end_position = self.char_to_word_offset[first], self.char_to_word_offset[last]


@dataclass(eq=False)
class SquadFeatures:
    """One window. The maps go by position in `input_ids`, and `p_mask` is 1 where no answer can be."""

    input_ids: list[int]
    attention_mask: list[int]
    token_type_ids: list[int]
    cls_index: int
    p_mask: list[int]
    example_index: int
    unique_id: int
    paragraph_len: int
    token_is_max_context: dict[int, bool]
    tokens: list[str]
    token_to_orig_map: dict[int, int]
    start_position: int
    end_position: int
    is_impossible: bool
    qas_id: Any = None
    encoding: Any = None


def squad_convert_example_to_features_init(tokenizer_for_convert: Any) -> None:
    """Set the tokenizer of this process."""
    global _tokenizer
    _tokenizer = tokenizer_for_convert


def _answer(example: SquadExample, pieces: list[str], words: list[int]) -> range:
    """The pieces of the answer's words, without those that are not the answer's own, such as a bracket."""
    whole = range(bisect_left(words, example.start_position), bisect_right(words, example.end_position))
    wanted = _tokenizer.tokenize(example.answer_text)
    fitting = (range(start, start + len(wanted)) for start in range(whole.start, whole.stop - len(wanted) + 1))
    return next((span for span in fitting if span and pieces[span.start : span.stop] == wanted), whole)


def _best_window(windows: list[range], position: int, stride: int) -> range:
    """The one that gives a token the most context on its shorter side."""
    near = windows[max(position - len(windows[0]), 0) // stride : position // stride + 1]
    return max(
        (window for window in near if position in window),
        key=lambda window: min(position - window[0], window[-1] - position) + len(window) / 100,
    )


def squad_convert_example_to_features(
    example: SquadExample,
    max_seq_length: int,
    doc_stride: int,
    max_query_length: int,
    padding_strategy: Any,
    is_training: bool,
) -> list[SquadFeatures]:
    """A training example whose answer is not at its position gives none."""
    tokenizer, is_labelled = _tokenizer, is_training and not example.is_impossible
    marked = " ".join(example.doc_tokens[example.start_position : example.end_position + 1])
    if is_labelled and " ".join((example.answer_text or "").split()) not in marked:
        return []
    space = " " * type(tokenizer).__name__.startswith(("Roberta", "Longformer", "Bart"))
    split = [tokenizer.tokenize(space + word) for word in example.doc_tokens]
    pieces, words = [piece for word in split for piece in word], [at for at, word in enumerate(split) for _ in word]
    query = tokenizer.encode(example.question_text, add_special_tokens=False)[:max_query_length]
    room = max_seq_length - len(query) - tokenizer.num_special_tokens_to_add(pair=True)
    if tokenizer.padding_side != "right":
        raise OldArgumentError('SQuAD\'s features with padding on the left need "transformers<5"')
    starts = range(0, min(max(len(pieces) - room, 0) + doc_stride, len(pieces)), doc_stride)
    windows = [range(start, min(start + room, len(pieces))) for start in starts]
    ids, answer = tokenizer.convert_tokens_to_ids(pieces), _answer(example, pieces, words) if is_labelled else range(0)
    offset = tokenizer.build_inputs_with_special_tokens(query, [_NO_TOKEN]).index(_NO_TOKEN)  # of the context
    special = set(tokenizer.all_special_ids)

    def features(window: range) -> SquadFeatures:
        options = {"padding": padding_strategy, "max_length": max_seq_length, "truncation": False}
        encoded = tokenizer.prepare_for_model(
            query, ids[window.start : window.stop], return_token_type_ids=True, return_attention_mask=True, **options
        )
        tokens, shift = encoded["input_ids"], offset - window.start
        first = tokens.index(tokenizer.cls_token_id)
        is_inside = bool(answer) and answer[0] in window and answer[-1] in window
        ends = (answer[0] + shift, answer[-1] + shift) if is_inside else (first, first) if is_labelled else (0, 0)
        return SquadFeatures(
            tokens,
            encoded["attention_mask"],
            encoded["token_type_ids"],
            cls_index=first,
            p_mask=[int(place != first and (place < offset or token in special)) for place, token in enumerate(tokens)],
            example_index=0,
            unique_id=0,
            paragraph_len=len(window),
            token_is_max_context={at + shift: _best_window(windows, at, doc_stride) is window for at in window},
            tokens=tokenizer.convert_ids_to_tokens(tokens[: sum(encoded["attention_mask"])]),
            token_to_orig_map={at + shift: words[at] for at in window},
            start_position=ends[0],
            end_position=ends[1],
            is_impossible=example.is_impossible or (is_labelled and not is_inside),
            qas_id=example.qas_id,
        )

    return list(map(features, windows))
