"""`eval_loss` is the mean of the batches' mean losses, each weighted by its rows and not by its labels."""

from __future__ import annotations

from compatfix.core.fix import CHOICE, Fix, issue
from compatfix.core.versions import Span

FIX = Fix(
    id="eval-loss-batches",
    severity="wrong-scale",
    summary="eval_loss depends on the evaluation's batch size.",
    symptom="No message is printed. The same model has another eval_loss with another batch size or number of ranks.",
    remedy="Nothing: a mean over examples and a mean over tokens are both in use, and earlier scores must stay "
    "comparable.",
    upstream=issue(39241),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["evaluated", "uneven-targets"]],
    hooks=(),
    kind=CHOICE,
    advice="Compare runs at one per_device_eval_batch_size; with 1 it is the mean over examples.",
    only_if="examples have different numbers of loss tokens",
)
