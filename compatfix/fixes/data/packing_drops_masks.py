"""From 0.17 to 0.19 SFTTrainer keeps only `input_ids` for packing, so the masks of the prompts are gone.

TRL still prepares the rows and packs them; only the choice of columns between the two is made here.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import CONTRADICTS, Call
from compatfix.core.fix import Fix
from compatfix.core.versions import Span

_ID = "packing-drops-masks"
_MASKS = {"completion_mask": "completion_only_loss", "assistant_masks": "assistant_only_loss"}


def _prepare(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, args, kwargs)
    trainer, options = call.instance, call["args"]
    wanted = [mask for mask, name in _MASKS.items() if getattr(trainer, name, 0) or getattr(options, name, 0)]
    if not (call["packing"] and wanted and options.max_length):
        return call.run()
    uncut = copy.copy(options)
    uncut.max_length, uncut.use_liger_kernel = None, False  # Liger's columns drop the masks too
    rows = call.vary(args=uncut, packing=False)
    if not (masks := [mask for mask in wanted if mask in next(iter(rows), ())]):
        return call.run()
    messages.acted(_ID, f"packing dropped {' and '.join(masks)}", "the prompts are now masked", CONTRADICTS)
    strategy = [options.packing_strategy] if hasattr(options, "packing_strategy") else []
    pack = sys.modules["trl.trainer.sft_trainer"].pack_dataset
    return pack(rows.select_columns(["input_ids", *masks]), options.max_length, *strategy)


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="With packing, SFTTrainer trains on the prompts that it should mask.",
    symptom="No message is printed. The model learns to write the user's turns too.",
    remedy="The masks are packed with the tokens.",
    upstream="https://github.com/huggingface/trl/issues/3728",
    affects=({"trl": Span("0.17.0", "0.20.0")},),
    bites_if=[["packing", "masked-prompts"]],
    hooks=(gate.around("trl.trainer.sft_trainer:SFTTrainer._prepare_dataset", _prepare, takes=("args", "packing")),),
    changes_numbers=True,
    only_if="you pack with completion_only_loss or assistant_only_loss",
)
