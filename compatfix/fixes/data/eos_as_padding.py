"""`DataCollatorForLanguageModeling` masks by the padding token's id, so also an eos that is part of a row.

An eos is a row's own if the attention mask has it and it follows another token of the row. So of the run that ends a
row which was padded beforehand without a mask, the first is the end of the text and the others are padding.
"""

from __future__ import annotations

from compatfix.core import gate
from compatfix.core.calls import ARITHMETIC, Call, Edit
from compatfix.core.fix import Fix, issue
from compatfix.core.versions import Span
from compatfix.fixes.data import _collating as collating

_ID = "eos-as-padding"


def _count_eos(call: Call) -> Edit | None:
    collator, batch = call.instance, call.result
    eos = None if collator.mlm else getattr(collator.tokenizer, "eos_token_id", None)
    if eos is None or eos != collator.tokenizer.pad_token_id or batch["input_ids"].ndim != 2:
        return None
    ids, labels = batch["input_ids"], batch["labels"] + 0  # a copy, of a tensor or an array
    held = batch["attention_mask"] != 0 if "attention_mask" in batch else ids == ids
    for line, place in zip(held, collating.places(collator, call["examples"], ids.shape[1])):
        line[: place.start] = line[place.stop :] = False
    ends = (held & (ids == eos) & (labels == -100))[:, 1:] & (held & (ids != eos))[:, :-1]
    if not ends.any():
        return None
    labels[:, 1:][ends] = eos
    was, now = (
        "the collator masked the eos token as padding",
        "it is now counted in the loss, so that the model learns to stop",
    )
    return Edit(ARITHMETIC, was, now, assign=[(batch, "labels", labels)])


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="DataCollatorForLanguageModeling, SFTTrainer's default up to TRL 0.16.0, leaves the eos token out of the "
    "loss.",
    symptom="No message is printed. The fine-tuned model does not stop generating.",
    remedy="An example's own eos token is counted in the loss. Padding is not, even if you padded the examples "
    "yourself.",
    upstream=issue(23530),
    affects=({"transformers": Span("4.38.0")},),
    bites_if=[["causal-model", "eos-is-padding"]],
    hooks=(gate.after(collating.METHODS, _count_eos, takes=("examples",)),),
    changes_numbers=True,
    only_if="pad_token is eos_token",
)
