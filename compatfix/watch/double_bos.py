"""A row starts with one bos token."""

from __future__ import annotations

from compatfix.watch.rows import leading
from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning, if most rows start with exactly two. More than that is padding."""
    text = seen.text
    starts = [leading(row.attended, text.bos) for row in seen.rows]
    doubled = starts.count(2)
    if text.bos is None or doubled < 2 or 2 * doubled <= len(starts) or (text.bos == text.pad and max(starts) > 2):
        return None
    return (
        f"{doubled} of {len(starts)} rows start with two bos tokens. The chat template or your text has one, and the "
        "tokenizer adds another. Tokenize with `add_special_tokens=False`."
    )
