"""Trainer takes a stream for one endless epoch, and skips every batch of the run from its start. A finite one ends
before that. The checkpoint's `epoch` has the place: the passes, plus the batches as a share of the whole run's.
"""

from __future__ import annotations

from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span
from compatfix.training import resuming

FIX = Fix(
    id=resuming.STREAM,
    severity="wrong-training",
    summary="A resume after the first pass over a streamed dataset ends at once, or restarts the stream.",
    symptom='"There seems not to be a single sample in your epoch_iterator", and train() returns before max_steps; '
    "from 4.57 no message, and the run restarts at the first example.",
    errors=["There seems not to be a single sample in your epoch_iterator"],
    remedy="The run continues from the pass and the batch that the checkpoint recorded.",
    upstream=source("transformers", "5.27.1", "trainer.py"),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed", "stream-repeated"]],
    hooks=resuming.HOOKS,
    requires=("load-state-order",),
    changes_numbers=True,
    only_if="the data has no length and is read more than once",
)
