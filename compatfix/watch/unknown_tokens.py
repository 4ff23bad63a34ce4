"""Most of the text is not the unknown token."""

from __future__ import annotations

from compatfix.watch.seen import Seen

_ENOUGH = 32  # tokens


def breach(seen: Seen) -> str | None:
    """The warning, unless that token also pads, starts or ends a row."""
    text = seen.text
    if text.unknown is None or text.unknown in (text.pad, text.bos, *text.stops):
        return None
    words = [one for row in seen.rows for one in row.attended if one == text.unknown or one not in text.special]
    unknown = words.count(text.unknown)
    if len(words) < _ENOUGH or 2 * unknown <= len(words):
        return None
    return (
        f"{unknown} of {len(words)} tokens are the unknown token, so the model sees little of the text. The tokenizer "
        "is for another language or script, or was made without its vocabulary. Load the model's own with "
        "`AutoTokenizer.from_pretrained`, or choose a multilingual model."
    )
