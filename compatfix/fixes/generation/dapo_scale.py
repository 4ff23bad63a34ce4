"""DAPO's loss is divided by the tokens of a whole generation, which need not be one accumulation window."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import ARITHMETIC, Call, Edit
from compatfix.core.fix import Fix
from compatfix.core.versions import Span

_ID = "dapo-scale"
_LOSSES = ("dapo", "cispo", "vespo")


def _count_the_window(call: Call) -> Edit | None:
    trainer, inputs = call.instance, call["inputs"]
    if trainer.loss_type not in _LOSSES or not trainer.model.training:
        return None
    share = trainer.current_gradient_accumulation_steps / trainer.args.steps_per_generation
    if share == 1:
        return None
    counted = {**inputs, "num_items_in_batch": inputs["num_items_in_batch"] * share}
    was, now = (
        f"the {trainer.loss_type} loss and its gradient were multiplied by {share:g}",
        "they are now a mean over each step",
    )
    return Edit(ARITHMETIC, was, now, {"inputs": counted})


FIX = Fix(
    id=_ID,
    severity="wrong-scale",
    summary="GRPO's DAPO loss is multiplied by gradient_accumulation_steps / steps_per_generation.",
    symptom='No message is printed. The gradient norm differs from that of loss_type="grpo" by that factor.',
    remedy="The loss is divided by the tokens of one accumulation window, as in later releases of TRL.",
    upstream="https://github.com/huggingface/trl/pull/6024",
    affects=({"trl": Span("0.22.0", "1.9.1")},),
    hooks=(gate.before("trl.trainer.grpo_trainer:GRPOTrainer._compute_loss", _count_the_window, takes=("inputs",)),),
    changes_numbers=True,
    only_if="you set steps_per_generation or generation_batch_size",
    bites_if=[["grpo", "generation-steps"]],
)
