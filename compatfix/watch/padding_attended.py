"""Real tokens do not attend to padding. In a causal model, padding on the right is never attended to."""

from __future__ import annotations

from compatfix.runtime import models
from compatfix.watch.rows import leading
from compatfix.watch.seen import Seen

_MAKE_THEIR_OWN_MASK = ("xlm", "flaubert", "fnet")  # the last has no attention


def breach(seen: Seen) -> str | None:
    """The warning."""
    text, rows = seen.text, [row for row in seen.rows if row.mask]
    if text.pad is None or not (text.causal or _attends_both_ways(seen)):
        return None
    ends = [(row.attended, [] if text.causal else row.attended[::-1]) for row in rows]
    runs = [max(leading(side, text.pad) for side in sides) for sides in ends]
    padded = sum(run >= max(text.least_padding, 2) and run < len(row.ids) for run, row in zip(runs, rows))
    if not padded or len(set(runs)) == 1:  # the same run in every row is part of a format
        return None
    return (
        f"in {padded} of {len(rows)} rows the real tokens attend to padding. The batch has no attention mask, or one "
        "of all ones. Let the collator return the mask: `tokenizer.pad(rows, return_tensors='pt')` has it."
    )


def _attends_both_ways(seen: Seen) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    model = models.unwrap(seen.loop.model)
    kind, decodes = model.config.model_type, getattr(model.config, "is_decoder", False)
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and kind not in _MAKE_THEIR_OWN_MASK and not decodes
    return is_encoder and models.computes_upstreams_loss(model)
