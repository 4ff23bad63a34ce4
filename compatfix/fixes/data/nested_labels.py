"""Trimming the last batch cuts into labels that are a list by row. The mechanism is in `gathering`."""

from __future__ import annotations

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.fixes.data import _gathering as gathering

FIX = Fix(
    id=gathering.NESTED,
    severity="wrong-scale",
    summary="In an evaluation's last batch, each image loses the boxes or masks beyond the number of images.",
    symptom="No message is printed. mAP and similar metrics are too low, and depend on the batch size.",
    remedy="Labels that are a list with one entry per example are gathered and trimmed per example, and so are the "
    "outputs.",
    upstream=issue(43388),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["evaluated", "labels-by-row"]],
    hooks=(gathering.hook(gathering.NESTED),),
    changes_numbers=True,
    only_if="labels are a list with an entry for each example, as for DETR and Mask2Former",
)
