"""Before 5.2 a resume keeps the checkpoint's batch size but takes the new accumulation steps. From 5.2 it takes the new
batch size, and skips as many batches as if that had always been the size. The checkpoint's `epoch` has the true place.
"""

from __future__ import annotations

from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.training import resuming

FIX = Fix(
    id=resuming.BATCH_SIZE,
    severity="wrong-training",
    summary="A resume with another batch size repeats some examples, or never trains them.",
    symptom="At most a warning that per_device_train_batch_size does not match the checkpoint's.",
    remedy="The run trains the remaining examples.",
    upstream=issue(43708),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["resumed", "other-batch-size"]],
    hooks=resuming.HOOKS,
    changes_numbers=True,
    only_if="you change the batch size at a resume",
)
