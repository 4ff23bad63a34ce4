"""A decoder that classifies a row takes its last token that is not `config.pad_token_id`."""

from __future__ import annotations

from compatfix.core import code, models
from compatfix.training.watch.seen import Breach, Seen, need


def breach(seen: Seen) -> Breach | None:
    """Where the examples are padded on the right with another token."""
    model = models.unwrap(seen.loop.model)
    classifies = type(model).__name__.endswith("ForSequenceClassification") and models.computes_upstreams_loss(model)
    pools = classifies and {"pad_token_id", "pooled_logits"} <= code.words(model.forward)
    need(pools, "the model is not a decoder that classifies")
    pad = getattr(model.config, "pad_token_id", None)
    need(pad is not None, "the config has no pad_token_id")
    wrong = sum(bool(row.mask) and not row.mask[-1] and row.ids[-1] != pad for row in seen.examples())
    if not wrong:
        return None
    return Breach(
        f"{wrong} of {len(seen.rows)} examples are padded with another token than the model's config names",
        "They are classified from a padding position",
        "Set `model.config.pad_token_id = tokenizer.pad_token_id`",
    )
