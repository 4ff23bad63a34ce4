"""Data sets that cut text into rows of tokens."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from compatfix.core.protocols import Tensor


class ConstantLengthDataset(torch.utils.data.IterableDataset):
    """Joins texts and cuts them into rows of `seq_length`, a buffer at a time. A buffer's remainder is dropped."""

    def __init__(
        self,
        tokenizer: Any,
        dataset: Any,
        dataset_text_field: str | None = None,
        formatting_func: Callable[[Any], str] | None = None,
        infinite: bool = False,
        seq_length: int = 1024,
        num_of_sequences: int = 1024,
        chars_per_token: float = 3.6,
        eos_token_id: int = 0,
        shuffle: bool = True,
        append_concat_token: bool = True,
        add_special_tokens: bool = True,
    ) -> None:
        if dataset_text_field is None and formatting_func is None:
            raise ValueError("ConstantLengthDataset needs dataset_text_field or formatting_func")
        self.tokenizer, self.dataset, self.infinite, self.shuffle = tokenizer, dataset, infinite, shuffle
        self.dataset_text_field, self.formatting_func = dataset_text_field, formatting_func
        self.seq_length, self.max_buffer_size = seq_length, seq_length * chars_per_token * num_of_sequences
        self.concat_token_id = tokenizer.eos_token_id or eos_token_id
        self.append_concat_token, self.add_special_tokens = append_concat_token, add_special_tokens
        self.current_size = 0

    def __len__(self) -> int:
        return len(self.dataset)  # of texts, not of rows, as it always was

    def _texts(self) -> Iterator[str]:
        again = True
        while again:
            again = False
            for row in self.dataset:
                yield self.formatting_func(row) if self.formatting_func else row[self.dataset_text_field]
                again = self.infinite

    def _buffers(self) -> Iterator[list[str]]:
        texts, size = [], 0
        for text in self._texts():
            texts.append(text)
            size += len(text)
            if size >= self.max_buffer_size:
                yield texts
                texts, size = [], 0
        if texts:
            yield texts

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        end, length = [self.concat_token_id] * self.append_concat_token, self.seq_length
        for texts in self._buffers():
            encoded = self.tokenizer(texts, add_special_tokens=self.add_special_tokens, truncation=False)["input_ids"]
            tokens = [token for ids in encoded for token in ids + end]
            rows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]
            if self.shuffle:
                random.shuffle(rows)
            for row in rows:
                self.current_size += 1
                yield {"input_ids": torch.tensor(row), "labels": torch.tensor(row)}


class _Rows(torch.utils.data.Dataset):
    examples: list[Any]

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Any:
        return self.examples[index]


class LineByLineTextDataset(_Rows):
    """One row for each line of a file that is not blank."""

    def __init__(self, tokenizer: Any, file_path: str, block_size: int) -> None:
        lines = [line for line in Path(file_path).read_text("utf-8").splitlines() if line.strip()]
        encoded = tokenizer(lines, truncation=True, max_length=block_size)["input_ids"]
        self.examples = [{"input_ids": torch.tensor(ids)} for ids in encoded]


class TextDataset(_Rows):
    """A file in whole blocks, each with the tokenizer's special tokens. It keeps no cache beside the file."""

    def __init__(
        self, tokenizer: Any, file_path: str, block_size: int, overwrite_cache: bool = False, cache_dir: Any = None
    ) -> None:
        encoded = tokenizer(Path(file_path).read_text("utf-8"), return_special_tokens_mask=True, verbose=False)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        first, last = (added.index(0), len(ids) - added[::-1].index(0)) if 0 in added else (0, 0)
        before, after = ids[:first], ids[last:]
        size = block_size - len(before) - len(after)
        starts = range(first, last - size + 1, size) if last else ()
        self.examples = [torch.tensor(before + ids[start : start + size] + after) for start in starts]
