"""Extractive question answering. A long context is read in windows that overlap."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import GeneratorType
from typing import Any

import torch
from transformers.pipelines.base import ChunkPipeline

from compatfix.core.protocols import Tensor
from compatfix.legacy.restored.pipelines.generating import Options, given

_READING = ("padding", "doc_stride", "max_seq_len")
_CHOOSING = ("top_k", "max_answer_len", "handle_impossible_answer", "align_to_words")


def _example(item: Any) -> dict[str, str]:
    if not isinstance(item, Mapping):
        item = {"question": getattr(item, "question_text", None), "context": getattr(item, "context_text", None)}
    if lacking := [name for name in ("question", "context") if not item.get(name)]:
        raise ValueError(f"the pipeline needs a {lacking[0]}")
    return {"question": item["question"], "context": item["context"]}


def _examples(args: tuple[Any, ...], kwargs: Options) -> Any:
    if len(args) == 2 and all(isinstance(text, str) for text in args):
        return [dict(zip(("question", "context"), args))]
    if args or kwargs.keys() & {"X", "data"}:
        items = list(args) if args[1:] else args[0] if args else kwargs.get("X", kwargs.get("data"))
        is_lazy = isinstance(items, (GeneratorType, torch.utils.data.Dataset))
        return (
            items
            if is_lazy
            else list(items)
            if isinstance(items, Iterable) and not isinstance(items, Mapping)
            else [items]
        )
    questions, contexts = (kwargs.get(name) for name in ("question", "context"))
    if questions is None or contexts is None:
        raise ValueError("the pipeline needs question= and context=")
    questions = [questions] if isinstance(questions, str) else list(questions)
    contexts = [contexts] * len(questions) if isinstance(contexts, str) else list(contexts)
    if len(questions) != len(contexts):
        raise ValueError(f"there are {len(questions)} questions for {len(contexts)} contexts")
    return [{"question": question, "context": context} for question, context in zip(questions, contexts)]


class QuestionAnsweringPipeline(ChunkPipeline):
    """Gives `{"score": ..., "start": ..., "end": ..., "answer": ...}`, or a list of those."""

    _load_processor = _load_image_processor = _load_feature_extractor = _load_video_processor = False
    _load_tokenizer = True
    default_input_names = "question,context"

    def _sanitize_parameters(self, **options: Any) -> tuple[Options, Options, Options]:
        options.setdefault("top_k", options.get("topk"))
        reading, choosing = (given(**{name: options.get(name) for name in names}) for names in (_READING, _CHOOSING))
        if small := [name for name in _CHOOSING[:2] if choosing.get(name, 1) < 1]:
            raise ValueError(f"{small[0]} must be at least 1")
        return reading, {}, choosing

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        examples = _examples(args, kwargs)
        return super().__call__(
            examples[0] if isinstance(examples, list) and len(examples) == 1 else examples, **kwargs
        )

    def preprocess(
        self, item: Any, padding: object = False, doc_stride: int | None = None, max_seq_len: int | None = None
    ) -> Iterator[Options]:
        example, tokenizer = _example(item), self.tokenizer
        length = max_seq_len or min(tokenizer.model_max_length, 384)
        side = int(tokenizer.padding_side == "right")  # where the context goes
        windows = tokenizer(
            *[example["context"], example["question"]][:: -1 if side else 1],
            padding=padding,
            truncation="only_second" if side else "only_first",
            max_length=length,
            stride=min(length // 2, 128) if doc_stride is None else doc_stride,
            return_overflowing_tokens=True,
        )
        for number, encoding in enumerate(windows.encodings):
            inputs = {name: torch.tensor([windows[name][number]]) for name in tokenizer.model_input_names}
            window = _Window(example["context"], encoding, side)
            yield {**inputs, "window": window, "is_last": number == len(windows.encodings) - 1}

    def _forward(self, inputs: Options) -> Options:
        outputs = self.model(**{name: inputs[name] for name in self.tokenizer.model_input_names}, return_dict=True)
        return {**inputs, "start": outputs.start_logits, "end": outputs.end_logits}

    def _chances(self, output: Options) -> tuple[Tensor, Tensor]:
        """Of each token to start and to end the answer. The context's tokens and the cls token share them."""
        encoding, side = output["window"].encoding, output["window"].side
        is_open = [
            part == side or token == self.tokenizer.cls_token_id
            for part, token in zip(encoding.sequence_ids, encoding.ids)
        ]
        own = slice(len(is_open)) if side else slice(-len(is_open), None)  # without a batch's padding
        start, end = (
            output[name][0, own].float().masked_fill(~torch.tensor(is_open), -torch.inf).softmax(0)
            for name in ("start", "end")
        )
        return start, end

    def postprocess(
        self,
        outputs: list[Options],
        top_k: int = 1,
        max_answer_len: int = 15,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> Options | list[Options]:
        """Spans with the same words add up their scores."""
        answers: dict[str, Options] = {}
        nothing = 1.0
        for output in outputs:
            window, (start, end) = output["window"], self._chances(output)
            nothing = min(nothing, float(start[0] * end[0]))
            in_context = torch.tensor([part == window.side for part in window.encoding.sequence_ids])
            spans = torch.outer(start * in_context, end * in_context).triu().tril(max_answer_len - 1).flatten()
            best = spans.topk(min(2 * top_k + 10 if align_to_words else top_k, len(spans)))
            for score, place in zip(best.values.tolist(), best.indices.tolist()):
                if score > 0:
                    found = window.answer(*divmod(place, len(start)), align_to_words)
                    answers.setdefault(found["answer"].lower(), {"score": 0.0, **found})["score"] += score
        empty = [{"score": nothing, "start": 0, "end": 0, "answer": ""}] * handle_impossible_answer
        ranked = sorted([*answers.values(), *empty], key=lambda answer: -answer["score"])[:top_k]
        return ranked[0] if len(ranked) == 1 else ranked


@dataclass
class _Window:
    context: str
    encoding: Any
    side: int

    def answer(self, first: int, last: int, whole_words: bool) -> Options:
        encoding = self.encoding
        edges = [
            encoding.word_to_chars(encoding.word_ids[at], self.side) if whole_words else encoding.offsets[at]
            for at in (first, last)
        ]
        return {"start": edges[0][0], "end": edges[1][1], "answer": self.context[edges[0][0] : edges[1][1]]}
