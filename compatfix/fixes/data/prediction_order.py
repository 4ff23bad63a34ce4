"""From 4.46 length grouping also shuffles what is evaluated, and nothing puts the rows back.

The sampler is replaced, not the result sorted: code that sorts it back by the loader's order then stays right.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar

from compatfix.core import gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span

_ID = "prediction-order"

# Whether the loader that is being made only serves a mean loss, for which grouping is faster and as good.
_loss_only: ContextVar[bool] = ContextVar("loss_only", default=False)


def _note_use(call: Call) -> None:
    call.cleanup.callback(_loss_only.reset, _loss_only.set(call.instance.compute_metrics is None))


def _in_order(call: Call) -> Edit | None:
    if type(call.result) is not sys.modules["transformers.trainer"].LengthGroupedSampler or _loss_only.get():
        return None
    sampler = sys.modules["torch"].utils.data.SequentialSampler(range(len(call.result)))
    was, now = "predictions were shuffled by length grouping", "they now come in the dataset's order"
    return Edit(CONTRADICTS, was, now, result=sampler)


FIX = Fix(
    id=_ID,
    severity="lost-work",
    summary="Under length grouping, predict() returns the examples in a random order.",
    symptom="No message is printed. Predictions belong to other examples of the dataset.",
    remedy="predict() and compute_metrics get the dataset's order. An evaluation of the loss alone stays grouped.",
    upstream=issue(33514),
    affects=({"transformers": Span("4.46.0")},),
    bites_if=[["length-grouping", "predicted"]],
    hooks=(
        gate.after("transformers.trainer:Trainer._get_eval_sampler", _in_order),
        gate.before("transformers.trainer:Trainer.get_eval_dataloader", _note_use),
    ),
    only_if="you group by length",
)
