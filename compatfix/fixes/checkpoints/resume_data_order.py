"""`skip_first_batches` builds a new data loader whose epoch is 0, and from accelerate 1.7 it tells the sampler so.

transformers 5 sets the epoch again afterwards, and accelerate 1.15 carries it over.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import ARITHMETIC, SAME_RESULT, Call, Edit
from compatfix.core.fix import TRAINING, Fix, issue
from compatfix.core.versions import Span
from compatfix.training.runs import loaders


def _carry_epoch(call: Call) -> Edit | None:
    before, after = (getattr(loader, "dataloader", loader) for loader in (call["dataloader"], call.result))  # for XLA
    if not (hasattr(before, "iteration") and hasattr(after, "iteration")) or after.iteration == before.iteration:
        return None
    follows_epoch = any(hasattr(sampler, "set_epoch") for sampler in loaders.samplers(before))
    return Edit(ARITHMETIC if follows_epoch else SAME_RESULT, assign=[(after, "iteration", before.iteration)])


FIX = Fix(
    id="resume-data-order",
    severity="wrong-training",
    summary="A resume in the middle of an epoch replays the first epoch's order.",
    symptom="No message is printed. In the resumed epoch some examples are seen twice and others never.",
    remedy="The data loader that skips the finished batches keeps the epoch's shuffle.",
    upstream=issue(40690),
    affects=({"transformers": Span(fixed="5.0.0"), "accelerate": Span("1.7.0", "1.15.0")},),
    bites_if=[["resumed-within-later-epoch"]],
    hooks=(
        gate.after("accelerate.data_loader:skip_first_batches", _carry_epoch, TRAINING, imported_in=gate.LIBRARIES),
    ),
    changes_numbers=True,
    only_if="you resume in the middle of an epoch after the first",
)
