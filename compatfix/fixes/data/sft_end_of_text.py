"""Before 0.16 SFTTrainer adds no eos to a text, unless it packs; and in 0.15 not even then."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from typing import Any

from compatfix.core import gate, messages
from compatfix.core.calls import ARITHMETIC, Call
from compatfix.core.fix import Fix
from compatfix.core.versions import Span
from compatfix.legacy import text_ends
from compatfix.training.runs.loop import tokenizer_in

_ID = "sft-end-of-text"
_LOOKED_AT = 1000  # rows of a stream


def _ended(rows: Any, tokenizer: Any, limit: int | None, is_quiet: bool) -> Any:
    from tqdm.auto import tqdm

    tokenizer = tokenizer_in(tokenizer)
    markers = text_ends.markers_of(tokenizer)
    some = rows if hasattr(rows, "__len__") else itertools.islice(rows, _LOOKED_AT)
    some = tqdm(some, desc="Looking for texts without eos", delay=2, leave=False, disable=is_quiet)
    if any(text_ends.is_open(row["input_ids"], tokenizer, limit, markers) for row in some):
        rows = rows.map(text_ends.ended, batched=True, fn_kwargs={"tokenizer": tokenizer, "limit": limit})
        was, now = "SFTTrainer added no eos token to the texts", "each text that is not truncated now ends with one"
        messages.acted(_ID, was, now, ARITHMETIC)
    return rows


def _prepare(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = (call := Call(stock, args, kwargs)).named()
    rows, tokenizer = given["dataset"], given.get("processing_class", given.get("tokenizer"))
    texts = hasattr(rows, "column_names") and "input_ids" not in (rows.column_names or next(iter(rows)))
    declined = not (given.get("add_special_tokens", True) and given.get("append_concat_token", True))
    if not texts or declined or given.get("skip_prepare_dataset") or (given["packing"] and "args" not in given):
        return call.run()
    # SFTTrainer prepares its data before it has `args`. Where this method is not given them, TRL's own bars ignore
    # `disable_tqdm` too.
    is_quiet = getattr(given.get("args"), "disable_tqdm", False) or not messages.on_main_rank()
    if not given["packing"]:
        limit = given["args"].max_seq_length if "args" in given else given["max_seq_length"]
        return _ended(call.run(), tokenizer, limit, is_quiet)
    uncut = copy.copy(given["args"])
    uncut.max_seq_length = None
    rows = _ended(call.vary(args=uncut, packing=False), tokenizer, None, is_quiet)
    return stock(**{**given, "dataset": rows, "formatting_func": None})


FIX = Fix(
    id=_ID,
    severity="wrong-training",
    summary="SFTTrainer adds no eos token to a plain text.",
    symptom="No message is printed. The fine-tuned model does not stop generating.",
    remedy="A text that is not truncated, and does not end with a special token, gets an eos, as from TRL 0.16.",
    upstream="https://github.com/huggingface/trl/issues/1623",
    affects=({"trl": Span("0.8.0", "0.16.0")},),
    bites_if=[["texts-without-eos"]],
    hooks=(gate.around("trl.trainer.sft_trainer:SFTTrainer._prepare_dataset", _prepare, takes=("dataset", "packing")),),
    changes_numbers=True,
    only_if="your texts do not end with the eos token",
)
