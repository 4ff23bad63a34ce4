"""Circumstances of the data."""

from __future__ import annotations

from compatfix.doctor.circumstances.answers import (
    BY_TOKEN,
    DATA,
    Answer,
    Circumstance,
    at_most,
    every,
    grouped,
    in_config,
    negated,
    uses,
)
from compatfix.doctor.folders.run import SavedRun


def _foreign_tokenizer(run: SavedRun, _: str) -> Answer:
    generic = run.folder.tokenizer.get("tokenizer_class") in ("TokenizersBackend", "PreTrainedTokenizerFast")
    return at_most(every([not generic, in_config(run, "vocab_size")]))


def _masked_prompts(run: SavedRun, _: str) -> Answer:
    """Left unset, completion_only_loss follows the data."""
    off = run.option("completion_only_loss") is False
    return run.uses("completion_only_loss", "assistant_only_loss") or at_most(not off)


def _sft(run: SavedRun, _: str) -> Answer:
    return at_most(run.trainer in (None, "SFT"))


def _by_row(run: SavedRun, _: str) -> Answer:
    return at_most(negated(run.is_a(*BY_TOKEN, "ForSequenceClassification")))


def _data_seed(run: SavedRun, _: str) -> Answer:
    return run.option("data_seed") not in (None, run.option("seed")) if run.has_arguments else None


_C = Circumstance
CIRCUMSTANCES = {
    "data-seed": _C("data_seed is set", _data_seed),
    "length-grouping": _C("group_by_length or train_sampling_strategy groups the examples", grouped),
    "decoded-lists": _C("your code decodes many lists of token ids"),
    "tokenizer-counted": _C("len(tokenizer) is called for each example or batch"),
    "persistent-workers": _C("dataloader_persistent_workers is on", uses("dataloader_persistent_workers")),
    "own-sampler": _C("a sampler of your own shuffles by set_epoch"),
    "packing": _C("packing is on", uses("packing")),
    "masked-prompts": _C("completion_only_loss or assistant_only_loss masks the prompts", _masked_prompts, DATA),
    "flattened-rows": _C("sequences are flattened without flash attention"),
    "eos-is-padding": _C("pad_token is eos_token"),
    "own-labels": _C("DataCollatorForLanguageModeling is given examples with labels of their own"),
    "texts-without-eos": _C("SFTTrainer is given texts that do not end with eos", _sft, DATA),
    "labels-by-row": _C("the labels are a list with an entry for each example", _by_row, DATA),
    "uneven-targets": _C("examples have different numbers of loss tokens", look=DATA),
    "foreign-tokenizer": _C("the tokenizer names another family's class", _foreign_tokenizer, "tokenizer_config.json"),
}
