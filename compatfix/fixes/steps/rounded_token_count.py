"""From 5.23 the token count is a floating tensor, so an engine that casts the model's inputs casts it too."""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import ARITHMETIC, Call, Edit
from compatfix.core.fix import Fix, source
from compatfix.core.versions import Span

_ID = "rounded-token-count"


def _whole(call: Call) -> Edit | None:
    trainer, count = call.instance, call.result
    casts = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    casts = casts or getattr(trainer, "is_distributed_loading_by_transformers", False)
    if not casts or not getattr(count, "is_floating_point", bool)():
        return None
    # Trainer divides by the ranks that share a batch, which leaves a whole number only if it has gathered them.
    is_shared = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    is_whole = trainer.args.average_tokens_across_devices or not is_shared
    return Edit(ARITHMETIC, result=count.round().long()) if is_whole else None


FIX = Fix(
    id=_ID,
    severity="wrong-scale",
    summary="Under FSDP with mixed precision, the token count is rounded, or overflows so that the loss is 0.",
    symptom="In bf16 the loss is off by up to 0.4%. In fp16, with more than 65,504 tokens a step, the count is "
    "infinite: the loss is 0.0 and nothing is learned.",
    remedy="num_items_in_batch reaches the model as an integer, which FSDP does not cast, as before 5.23.",
    upstream=source("transformers", "5.23.0", "trainer.py"),
    affects=({"transformers": Span("5.23.0")},),
    bites_if=[["fsdp", "bf16"], ["fsdp", "fp16"]],
    hooks=(gate.after("transformers.trainer:Trainer._get_num_items_in_batch", _whole),),
    stand_in="two gloo ranks on the CPU",
    changes_numbers=True,
    only_if="you train with FSDP in bf16 or fp16",
)
