"""What the two fixes of `DataCollatorForLanguageModeling` share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

METHODS = (
    "transformers.data.data_collator:"
    "DataCollatorForLanguageModeling.torch_call DataCollatorForLanguageModeling.numpy_call"
)


def listed(values: Any) -> Any:
    """A tensor or an array as a list."""
    return values.tolist() if hasattr(values, "tolist") else values


def places(collator: Any, rows: list[Any], width: int) -> list[slice]:
    """Where each row lies in its line of the batch. The rest is the collator's own padding."""
    lengths = (len(row["input_ids"] if isinstance(row, Mapping) else row) for row in rows)
    left = collator.tokenizer.padding_side == "left"
    return [slice(width - length, width) if left else slice(0, length) for length in lengths]
