"""`skip_first_batches` builds a new data loader whose epoch is 0, and from accelerate 1.7 it tells the sampler so.

transformers 5 sets the epoch again afterwards, and accelerate 1.15 carries it over.
"""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.runs import loaders
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher


def _skip_first_batches(stock: Any, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    skipped = stock(dataloader, *args, **kwargs)
    before, after = (getattr(loader, "dataloader", loader) for loader in (dataloader, skipped))  # XLA wraps them
    if hasattr(before, "iteration") and hasattr(after, "iteration"):
        if after.iteration != before.iteration and any(hasattr(one, "set_epoch") for one in loaders.samplers(before)):
            messages.acted("resume-data-order")
        after.iteration = before.iteration
    return skipped


def _patch(patcher: Patcher, data_loader: Any) -> None:
    patcher.wrap_everywhere(data_loader, "skip_first_batches", _skip_first_batches, ("accelerate", "transformers"))


FIX = Fix(
    id="resume-data-order",
    severity="wrong-training",
    summary="A resume in the middle of an epoch replays the first epoch's order.",
    symptom="No message is printed. In the resumed epoch some examples are seen twice and others never.",
    remedy="The data loader that skips the finished batches keeps the epoch's shuffle.",
    upstream=issue(40690),
    affects=({"transformers": Span(fixed="5.0.0"), "accelerate": Span("1.7.0", "1.15.0")},),
    bites_if=[["resumed-within-later-epoch"]],
    hooks=(Hook("accelerate.data_loader", _patch),),
    changes_numbers=True,
    only_if="you resume in the middle of an epoch after the first",
)
