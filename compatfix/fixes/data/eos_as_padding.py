"""`DataCollatorForLanguageModeling` masks by the padding token's id, so also an eos that is part of a row.

An eos is a row's own if the attention mask has it and it follows another token of the row. So of the run that ends a
row which was padded beforehand without a mask, the first is the end of the text and the others are padding.
"""

from __future__ import annotations

from typing import Any

from compatfix.core.record import Fix, Hook, issue
from compatfix.core.versions import Span
from compatfix.fixes.data import collating
from compatfix.runtime import messages
from compatfix.runtime.guard import fail_safe
from compatfix.runtime.patching import Patcher

_ID = "eos-as-padding"


def _collate(stock: Any, collator: Any, /, examples: list[Any]) -> Any:
    batch = stock(collator, examples)
    with fail_safe(_ID):
        eos = None if collator.mlm else getattr(collator.tokenizer, "eos_token_id", None)
        if eos is None or eos != collator.tokenizer.pad_token_id or batch["input_ids"].ndim != 2:
            return batch
        ids, labels = batch["input_ids"], batch["labels"]
        held = batch["attention_mask"] != 0 if "attention_mask" in batch else ids == ids
        for line, place in zip(held, collating.places(collator, examples, ids.shape[1])):
            line[: place.start] = line[place.stop :] = False
        ends = (held & (ids == eos) & (labels == -100))[:, 1:] & (held & (ids != eos))[:, :-1]
        if ends.any():
            labels[:, 1:][ends] = eos
            messages.acted(
                _ID,
                "the collator masked the eos token as padding",
                "it is now counted in the loss, so that the model learns to stop",
            )
    return batch


def _patch(patcher: Patcher, collators: Any) -> None:
    for name in ("torch_call", "numpy_call"):
        patcher.wrap(collators.DataCollatorForLanguageModeling, name, _collate, takes=("examples",))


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
    hooks=(Hook("transformers.data.data_collator", _patch),),
    changes_numbers=True,
    only_if="pad_token is eos_token",
)
