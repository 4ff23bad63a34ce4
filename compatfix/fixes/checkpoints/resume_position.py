"""Up to 4.51 a resume works out its place as if every epoch had a whole number of accumulation windows."""

from __future__ import annotations

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training import resuming

FIX = Fix(
    id=resuming.POSITION,
    severity="wrong-training",
    summary="A resume lands on the wrong batch when the accumulation steps do not divide an epoch.",
    symptom="No message is printed. Batches are skipped or repeated, and the run ends with other weights than an "
    "uninterrupted one.",
    remedy="The run continues from the batch that the checkpoint recorded, or warns if the data no longer fits it.",
    upstream=issue(37923),
    affects=({"transformers": Span("4.38.0", "4.52.0")},),
    bites_if=[["resumed", "uneven-epochs"]],
    hooks=resuming.HOOKS,
    changes_numbers=True,
    only_if="you resume a run whose epochs are not a whole number of accumulation windows",
)
