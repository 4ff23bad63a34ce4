"""Some label is scored."""

from __future__ import annotations

from compatfix.training.watch.seen import Breach, Seen, need


def breach(seen: Seen) -> Breach | None:
    """Unless the loss gets a gradient from something other than the labels."""
    labelled = {step.labelled for step in seen.steps}
    need(labelled - {None}, "the batches have no `labels`")
    learns = any(values.gradient.nan_to_num().any() for step in seen.steps for values in step.values.values())
    if learns or labelled != {False}:
        return None
    return Breach(
        "every label of the first steps is -100: the answers are cut off, or the collator does not find their start",
        "Nothing is learned",
        "Raise `max_length`, or fix the response template",
    )
