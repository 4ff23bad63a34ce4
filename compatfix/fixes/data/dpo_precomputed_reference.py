"""TRL 0.12 computes the reference's log probabilities, and its collator drops them. Without a reference model the
policy is then compared with itself.
"""

from __future__ import annotations

import sys

from compatfix.core import gate
from compatfix.core.calls import CONTRADICTS, Call, Edit
from compatfix.core.fix import Fix
from compatfix.core.versions import Span

_ID = "dpo-precomputed-reference"
_COLUMNS = ("ref_chosen_logps", "ref_rejected_logps")


def _keep_in_batch(call: Call) -> Edit | None:
    examples, batch = call["examples"], call.result
    if not all(name in examples[0] and name not in batch for name in _COLUMNS):
        return None
    tensor = sys.modules["torch"].tensor
    return Edit(CONTRADICTS, assign=[(batch, name, tensor([row[name] for row in examples])) for name in _COLUMNS])


def _keep_columns(call: Call) -> Edit | None:
    kept = call.instance._signature_columns
    lacking = [name for name in _COLUMNS if name not in kept] if call.instance.precompute_ref_log_probs else []
    return Edit(CONTRADICTS, assign=[(call.instance, "_signature_columns", [*kept, *lacking])]) if lacking else None


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="DPO ignores the reference's log probabilities that it has precomputed.",
    symptom="No message is printed. Without a ref_model the loss stays at 0.693 and the rewards at 0.",
    remedy="The two columns reach the loss.",
    upstream="https://github.com/huggingface/trl/issues/2423",
    affects=({"trl": Span("0.12.0", "0.13.0")},),
    bites_if=[["precomputed-reference"]],
    hooks=(
        gate.after("trl.trainer.dpo_trainer:PreferenceCollator.torch_call", _keep_in_batch, takes=("examples",)),
        gate.after("trl.trainer.dpo_trainer:DPOTrainer._set_signature_columns_if_needed", _keep_columns),
    ),
    changes_numbers=True,
    only_if="precompute_ref_log_probs is on",
)
