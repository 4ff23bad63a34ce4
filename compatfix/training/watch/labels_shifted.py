"""Labels are not shifted by hand for a loss that shifts them again."""

from __future__ import annotations

from compatfix.training.runs.batches import IGNORED
from compatfix.training.watch.seen import Breach, Seen, need

_ENOUGH = 8  # labels


def breach(seen: Seen) -> Breach | None:
    """If every label is the next token, and most are not their own."""
    rows = seen.next_token()
    triples = (one for row in rows for one in zip(row.labels, row.ids, row.ids[1:], row.mask[1:] or row.ids))
    labelled = [(label, own, following) for label, own, following, on in triples if label != IGNORED and on]
    need(len(labelled) >= _ENOUGH, f"it needs {_ENOUGH} labels, and saw {len(labelled)}")
    ahead, in_place = (sum(one[0] == one[place] for one in labelled) for place in (2, 1))
    if ahead < 0.9 * len(labelled) or 2 * in_place > len(labelled):
        return None
    return Breach(
        f"{ahead} of {len(labelled)} labels are the next token already, and the loss shifts them again",
        "The model learns the token after the next one",
        "Do not shift them yourself. Use the whole sequence for both: `labels = input_ids`",
    )
