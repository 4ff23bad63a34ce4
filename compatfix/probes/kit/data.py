"""Token rows. The first token of each is its number, so that a batch shows which rows it holds."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

WORDS, WIDTH = 48, 10
Row = dict[str, Any]


def tokens(count: int, ragged: bool = False, prompt: int = 0) -> list[Row]:
    """Rows labelled with themselves. `prompt` labels are masked at the start; `ragged` masks some at the end."""
    generator = torch.Generator().manual_seed(7)
    rows = []
    for number in range(count):
        ids = torch.randint(4, WORDS, (WIDTH,), generator=generator)
        ids[0] = 4 + number % (WORDS - 4)
        labels = ids.clone()
        labels[:prompt] = -100
        if ragged:
            labels[3 + (number * number + number // 2) % (WIDTH - 2) :] = -100
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def classes(count: int) -> list[Row]:
    """Rows with one label of three each."""
    return [{**row, "labels": row["input_ids"][1] % 3} for row in tokens(count)]


def collate(rows: list[Row]) -> Row:
    """One batch."""
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def numbers(input_ids: Any) -> list[int]:
    """Which rows a batch holds."""
    return [int(first) - 4 for first in input_ids[:, 0]]


class Stream(torch.utils.data.IterableDataset):
    """Rows without a length."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)
