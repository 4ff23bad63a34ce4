"""Ends tokenized texts with eos, which the preparation of TRL before 0.16 did not."""

from __future__ import annotations

from typing import Any


def is_open(ids: list[int], tokenizer: Any, limit: int | None, markers: set[int]) -> bool:
    """Whether the text was not cut, and has no end yet. A chat template's marker is one, with a newline or without."""
    if tokenizer.eos_token_id is None or not ids or (limit is not None and len(ids) >= limit):
        return False
    return markers.isdisjoint(ids[1:][-2:]) and ids[-1] != tokenizer.eos_token_id


def markers_of(tokenizer: Any) -> set[int]:
    """The special tokens that may end a text."""
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return (special | {tokenizer.eos_token_id}) - ({tokenizer.unk_token_id} - {tokenizer.eos_token_id})


def ended(batch: Any, tokenizer: Any, limit: int | None) -> dict[str, list[list[int]]]:
    """A batch's lists by token, with an eos for each row that is open."""
    markers = markers_of(tokenizer)
    open_rows = [is_open(ids, tokenizer, limit, markers) for ids in batch["input_ids"]]
    last = {"input_ids": tokenizer.eos_token_id, "attention_mask": 1, "token_type_ids": 0}
    return {
        name: [[*row, value] if wanted else row for row, wanted in zip(batch[name], open_rows)]
        for name, value in last.items()
        if name in batch
    }
