"""From 0.17 to 0.19 SFTTrainer keeps only `input_ids` for packing, so the masks of the prompts are gone.

TRL still prepares the rows and packs them; only the choice of columns between the two is made here.
"""

from __future__ import annotations

import copy
from typing import Any

from compatfix.core.record import Fix, Hook
from compatfix.core.versions import Span
from compatfix.runtime import functions, messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Trainer

_ID = "packing-drops-masks"
_MASKS = {"completion_mask": "completion_only_loss", "assistant_masks": "assistant_only_loss"}


def _patch(patcher: Patcher, sft: Any) -> None:
    signature = functions.signature(sft.SFTTrainer._prepare_dataset)

    def prepare(stock: Any, trainer: Trainer, /, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(trainer, *args, **kwargs).arguments
        options = given["args"]
        wanted = [mask for mask, name in _MASKS.items() if getattr(trainer, name, 0) or getattr(options, name, 0)]
        if not (given["packing"] and wanted and options.max_length):
            return stock(trainer, *args, **kwargs)
        uncut = copy.copy(options)
        uncut.max_length, uncut.use_liger_kernel = None, False  # Liger's columns drop the masks too
        rows = stock(**{**given, "args": uncut, "packing": False})
        masks = [mask for mask in wanted if mask in next(iter(rows), ())]
        if not masks:
            return stock(trainer, *args, **kwargs)
        messages.acted(_ID, f"packing dropped {' and '.join(masks)}", "the prompts are now masked")
        strategy = [options.packing_strategy] if hasattr(options, "packing_strategy") else []
        return sft.pack_dataset(rows.select_columns(["input_ids", *masks]), options.max_length, *strategy)

    patcher.wrap(sft.SFTTrainer, "_prepare_dataset", prepare, takes=("args", "packing"))


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="With packing, SFTTrainer trains on the prompts that it should mask.",
    symptom="No message is printed. The model learns to write the user's turns too.",
    remedy="The masks are packed with the tokens.",
    upstream="https://github.com/huggingface/trl/issues/3728",
    affects=({"trl": Span("0.17.0", "0.20.0")},),
    bites_if=[["packing", "masked-prompts"]],
    hooks=(Hook("trl.trainer.sft_trainer", _patch),),
    changes_numbers=True,
    only_if="you pack with completion_only_loss or assistant_only_loss",
)
