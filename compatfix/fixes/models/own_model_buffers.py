"""transformers 5 builds buffers and plain tensors on the meta device too. See `loading.construction`."""

from __future__ import annotations

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.files.loading import own_models

FIX = Fix(
    id=own_models.BUFFERS,
    severity="lost-work",
    summary="from_pretrained leaves the buffers of your own model that it does not load as uninitialized memory.",
    symptom="No message is printed. Outputs are wrong or NaN, and differ from one loading to the next.",
    remedy="A buffer that _init_weights leaves unfilled gets the value that __init__ gives it.",
    upstream=issue(48892),
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["own-model", "own-buffers"]],
    hooks=own_models.hooks(own_models.BUFFERS),
    changes_numbers=True,
    only_if="your own or remote model code has a buffer that the checkpoint lacks, such as a loss's class weights",
)
