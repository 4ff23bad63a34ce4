"""A decoder that classifies a row takes its last token that is not `config.pad_token_id`."""

from __future__ import annotations

from compatfix.runtime import code, models
from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning, where the rows are padded on the right with another token."""
    model = models.unwrap(seen.loop.model)
    if not type(model).__name__.endswith("ForSequenceClassification") or not models.computes_upstreams_loss(model):
        return None
    pad, words = getattr(model.config, "pad_token_id", None), code.words(model.forward)
    if pad is None or not {"pad_token_id", "pooled_logits"} <= words:
        return None
    wrong = sum(bool(row.mask) and not row.mask[-1] and row.ids[-1] != pad for row in seen.rows)
    if not wrong:
        return None
    return (
        f"{wrong} of {len(seen.rows)} rows are classified by a padding token. They are padded with another token than "
        "the model's config names. Set `model.config.pad_token_id = tokenizer.pad_token_id`."
    )
