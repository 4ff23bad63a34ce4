"""Keywords of TRL's trainers that moved into a config. The table is `legacy/trl_keywords.py`."""

from __future__ import annotations

from functools import partial
from typing import Any

from compatfix.core import functions, guard
from compatfix.core.fix import OLD_CODE, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.legacy import attributes

_STAYED = ("sft", "dpo", "reward")
_MOVED = ("orpo", "cpo", "kto", "ppo")  # each has been in `trl.experimental` at some time


def _make(base: type, /, *args: Any, **kwargs: Any) -> None:
    from compatfix.legacy import trl_trainers

    with guard.users_code():  # it runs their formatting function, and must not hide its error behind TRL's
        trl_trainers.make(base, *args, **kwargs)


def _patch(patcher: Patcher, module: Any) -> None:
    method = module.__name__.rpartition(".")[2].removesuffix("_trainer")
    cls = getattr(module, "RewardTrainer" if method == "reward" else f"{method.upper()}Trainer")
    # What is left at an old place is a subclass that passes everything on.
    if "__init__" in vars(cls) and "processing_class" in functions.signature(cls.__init__).parameters:
        patcher.wrap(cls, "__init__", partial(_make, cls))


def _patch_model_config(patcher: Patcher, module: Any) -> None:
    attributes.take_old_names(patcher, module.ModelConfig)


FIX = Fix(
    id="old-trl-arguments",
    severity="crash",
    summary="TRL's trainers reject plain TrainingArguments, and keywords such as tokenizer, max_seq_length and beta.",
    symptom="\"SFTTrainer.__init__() got an unexpected keyword argument 'dataset_text_field'\", or "
    "\"'TrainingArguments' object has no attribute 'model_init_kwargs'\".",
    errors=["got an unexpected keyword argument dataset_text_field", "object has no attribute model_init_kwargs"],
    remedy="compatfix moves the options into the trainer's config, and prepares the dataset as the older TRL did.",
    upstream="https://github.com/huggingface/trl/pull/2306",
    affects=({"trl": Span("0.13.0")},),
    bites_if=[["old-code"]],
    hooks=(
        *(Hook(f"trl.trainer.{method}_trainer", _patch) for method in _STAYED + _MOVED),
        *(Hook(f"trl.experimental.{method}.{method}_trainer", _patch) for method in _MOVED),
        Hook("trl.trainer.model_config", _patch_model_config),
    ),
    kind=OLD_CODE,
)
