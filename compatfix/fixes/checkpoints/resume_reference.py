"""Without a reference model, TRL precomputes the reference's log probabilities with the policy, when it first needs a
data loader. By then a resume has loaded the trained weights; and for the evaluation set, training has moved them.
"""

from __future__ import annotations

from compatfix.core import guard, messages
from compatfix.core.calls import Call
from compatfix.core.fix import Fix
from compatfix.core.protocols import Trainer
from compatfix.core.versions import Span
from compatfix.training import resuming, runs
from compatfix.training.resuming import random_state

_ID = "resume-reference"


def _is_due(trainer: Trainer, part: str) -> bool:
    """An adapter's reference is the model without it, which training leaves as it is."""
    waits = getattr(trainer, f"_precomputed_{part}_ref_log_probs", None) is False and trainer.precompute_ref_log_probs
    sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    return bool(waits and trainer.ref_model is None and not hasattr(trainer.model, "peft_config") and not sharded)


def _for_evaluation(trainer: Trainer) -> None:
    strategy = getattr(trainer.args, "eval_strategy", None) or getattr(trainer.args, "evaluation_strategy", "no")
    if _is_due(trainer, "eval") and strategy != "no" and not isinstance(trainer.eval_dataset, (dict, type(None))):
        with random_state.preserved(), guard.users_code():
            trainer.get_eval_dataloader()
        messages.acted(_ID)


def _before_weights(resume: Call) -> None:
    trainer = resume.instance
    if _is_due(trainer, "train") and trainer.is_in_train:
        with guard.users_code():
            trainer.get_train_dataloader()
        _for_evaluation(trainer)
        messages.acted(
            _ID, "the resumed policy would have become its own reference", "the reference is now the initial model"
        )


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="A resumed DPO run precomputes its reference log probabilities from the trained weights.",
    symptom="No message is printed. The loss jumps back to 0.693. So does the first evaluation's loss, even without a "
    "resume.",
    remedy="The reference is computed before the checkpoint is loaded, and for evaluation before the first step.",
    upstream="https://github.com/huggingface/trl/pull/6443",
    affects=({"trl": Span(fixed="0.29.0")},),
    bites_if=[["resumed", "precomputed-reference", "own-reference"]],
    hooks=(
        *resuming.BEFORE_WEIGHTS.add(_before_weights, resuming.HOOK),
        *runs.subscribe(lambda run: _for_evaluation(run.trainer)),
    ),
    changes_numbers=True,
    only_if="precompute_ref_log_probs is on, without a ref_model or an adapter",
)
