"""Padding is not among the labels."""

from __future__ import annotations

from compatfix.training.watch.rows import Row, Text, leading
from compatfix.training.watch.seen import Breach, Seen, need


def breach(seen: Seen) -> Breach | None:
    """One padding token among an example's labels may be its end, so it takes more."""
    text, rows = seen.text, seen.labelled()
    found = [count for row in rows if (count := _scored(row, text)) >= max(text.least_padding, 2)]
    if not found:
        need(text.has_tokenizer or any(0 in row.mask for row in rows), "no tokenizer or mask tells what is padding")
        return None
    return Breach(
        f"{len(found)} of {len(rows)} examples have padding among their labels, {sum(found)} tokens in all",
        "The model learns to write padding, and the loss looks better than it is",
        "Mask them: `labels[attention_mask == 0] = -100`, or use DataCollatorForSeq2Seq",
    )


def _scored(row: Row, text: Text) -> int:
    same_length = len(row.labels) == len(row.mask)
    masked = sum(label == token and not on for token, label, on in zip(*row)) if same_length else 0
    # A tagger's class may have the padding token's number, so its labels count only under such tokens.
    trailing = leading(row.labels[::-1], text.pad)
    return max(masked, trailing if text.decodes else min(trailing, leading(row.ids[::-1], text.pad)))
