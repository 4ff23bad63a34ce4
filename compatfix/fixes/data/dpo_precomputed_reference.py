"""TRL 0.12 computes the reference's log probabilities, and its collator drops them. Without a reference model the
policy is then compared with itself.
"""

from __future__ import annotations

import sys
from typing import Any

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "dpo-precomputed-reference"
_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def _collate(stock: Any, collator: Any, /, examples: list[dict[str, Any]]) -> Any:
    batch = stock(collator, examples)
    if all(name in examples[0] and name not in batch for name in _COLUMNS):
        batch.update({name: sys.modules["torch"].tensor([row[name] for row in examples]) for name in _COLUMNS})
        messages.acted(_ID)
    return batch


def _columns(stock: Any, trainer: Trainer, /) -> None:
    stock(trainer)
    if trainer.precompute_ref_log_probs:
        trainer._signature_columns.extend([name for name in _COLUMNS if name not in trainer._signature_columns])


def _patch(patcher: Patcher, dpo: Any) -> None:
    patcher.wrap(dpo.PreferenceCollator, "torch_call", _collate, takes=("examples",))
    patcher.wrap(dpo.DPOTrainer, "_set_signature_columns_if_needed", _columns)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="DPO ignores the reference's log probabilities that it has precomputed.",
    symptom="No message is printed. Without a ref_model the loss stays at 0.693 and the rewards at 0.",
    remedy="The two columns reach the loss.",
    upstream="https://github.com/huggingface/trl/issues/2423",
    affects=({"trl": Span("0.12.0", "0.13.0")},),
    bites_if=[["precomputed-reference"]],
    hooks=(Hook("trl.trainer.dpo_trainer", _patch),),
    changes_numbers=True,
    only_if="precompute_ref_log_probs is on",
)
