"""A row starts with one bos token."""

from __future__ import annotations

from compatfix.training.watch.rows import leading
from compatfix.training.watch.seen import Breach, Seen, need


def breach(seen: Seen) -> Breach | None:
    """If most examples start with exactly two. More than that is padding."""
    text = seen.with_tokenizer()
    need(text.bos is not None, "the tokenizer has no bos token")
    starts = [leading(row.attended, text.bos) for row in seen.rows]
    doubled = starts.count(2)
    if doubled < 2 or 2 * doubled <= len(starts) or (text.bos == text.pad and max(starts) > 2):
        return None
    return Breach(
        f"{doubled} of {len(starts)} examples start with two bos tokens, one from the text and one from the tokenizer",
        "The model is trained on a prefix that it will not see at inference",
        "Tokenize with `add_special_tokens=False`",
    )
