"""Padding is not among the labels."""

from __future__ import annotations

from compatfix.watch.rows import Row, Text, leading
from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning. One scored padding token in a row may be its end, so it takes more."""
    text, rows = seen.text, [row for row in seen.rows if row.labels] if seen.text.scores else []
    found = [count for row in rows if (count := _scored(row, text)) >= max(text.least_padding, 2)]
    if not found:
        return None
    return (
        f"{len(found)} of {len(rows)} rows have padding among their labels, {sum(found)} tokens in all, so the model "
        "learns to write padding and the loss looks better than it is. The labels were copied from the padded inputs, "
        "or padded with the same token. Mask them: `labels[attention_mask == 0] = -100`, or use DataCollatorForSeq2Seq."
    )


def _scored(row: Row, text: Text) -> int:
    same_length = len(row.labels) == len(row.mask)
    masked = sum(label == token and not on for token, label, on in zip(*row)) if same_length else 0
    # A tagger's class may have the padding token's number, so its labels count only under such tokens.
    trailing = leading(row.labels[::-1], text.pad)
    return max(masked, trailing if text.decodes else min(trailing, leading(row.ids[::-1], text.pad)))
