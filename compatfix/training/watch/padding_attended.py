"""Real tokens do not attend to padding. In a causal model, padding on the right is never attended to."""

from __future__ import annotations

from compatfix.core import models
from compatfix.training.watch.rows import leading
from compatfix.training.watch.seen import Breach, Seen, need

_MAKE_THEIR_OWN_MASK = ("xlm", "flaubert", "fnet")  # the last has no attention


def breach(seen: Seen) -> Breach | None:
    """If some examples have a run of padding tokens that the mask lets through."""
    text, rows = seen.with_tokenizer(), [row for row in seen.rows if row.mask]
    need(text.pad is not None, "the tokenizer has no padding token")
    need(rows and (text.causal or _attends_both_ways(seen)), "compatfix does not know what this model attends to")
    ends = [(row.attended, [] if text.causal else row.attended[::-1]) for row in rows]
    runs = [max(leading(side, text.pad) for side in sides) for sides in ends]
    padded = sum(run >= max(text.least_padding, 2) and run < len(row.ids) for run, row in zip(runs, rows))
    if not padded or len(set(runs)) == 1:  # the same run in every row is part of a format
        return None
    return Breach(
        f"in {padded} of {len(rows)} examples real tokens attend to padding: the attention mask is missing or all ones",
        "The model's outputs depend on how much padding a batch has",
        "Let the collator return the mask, as `tokenizer.pad(examples, return_tensors='pt')` does",
    )


def _attends_both_ways(seen: Seen) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    model = models.unwrap(seen.loop.model)
    kind, decodes = model.config.model_type, getattr(model.config, "is_decoder", False)
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and kind not in _MAKE_THEIR_OWN_MASK and not decodes
    return is_encoder and models.computes_upstreams_loss(model)
