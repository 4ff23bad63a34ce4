"""Most of the text is not the unknown token."""

from __future__ import annotations

from compatfix.training.watch.seen import Breach, Seen, need

_ENOUGH = 32  # tokens


def breach(seen: Seen) -> Breach | None:
    """Unless that token also pads, starts or ends an example."""
    text = seen.with_tokenizer()
    need(text.unknown not in (None, text.pad, text.bos, *text.stops), "the tokenizer has no unknown token of its own")
    words = [one for row in seen.rows for one in row.attended if one == text.unknown or one not in text.special]
    need(len(words) >= _ENOUGH, f"it needs {_ENOUGH} tokens, and saw {len(words)}")
    unknown = sum(word == text.unknown for word in words)
    if 2 * unknown <= len(words):
        return None
    return Breach(
        f"{unknown} of {len(words)} tokens are the unknown token, as with another language's tokenizer",
        "The model sees little of the text",
        "Load the model's own tokenizer with `AutoTokenizer.from_pretrained`, or choose a multilingual model",
    )
