"""Some label is scored."""

from __future__ import annotations

from compatfix.watch.seen import Seen


def breach(seen: Seen) -> str | None:
    """The warning, unless the loss gets a gradient from something other than the labels."""
    learns = any(values.gradient.nan_to_num().any() for step in seen.steps for values in step.values.values())
    if learns or {step.labelled for step in seen.steps} != {False}:
        return None
    return (
        "no label is scored: `labels` is -100 everywhere in the first steps, so nothing is learned. The answers are "
        "cut off by the length limit, or the collator does not find their start. Look at "
        '`next(iter(trainer.get_train_dataloader()))["labels"]`, and raise `max_length` or mend the template.'
    )
