"""`Trainer(tokenizer=)`, `trainer.tokenizer` and `train(model_path=)`, which 5.0 removed."""

from __future__ import annotations

from typing import Any

from compatfix.core.record import OLD_CODE, Fix, Hook, source
from compatfix.core.versions import Span
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher

_NOT_YET = object()


class _Tokenizer:
    """Stands for `processing_class`, unless a subclass keeps a tokenizer of its own under the name."""

    def __get__(self, trainer: Any, owner: Any = None) -> Any:
        if trainer is None:
            raise AttributeError("tokenizer")
        if "tokenizer" in vars(trainer):
            return vars(trainer)["tokenizer"]
        processor = trainer.processing_class
        _say(trainer)
        return processor

    def __set__(self, trainer: Any, tokenizer: Any) -> None:
        # New code can keep a tokenizer here beside an image or audio processor, which must stay the one saved.
        processor = vars(trainer).get("processing_class", _NOT_YET)
        replaces = processor is None or (processor is not tokenizer and hasattr(processor, "convert_tokens_to_ids"))
        if replaces and hasattr(tokenizer, "save_pretrained"):
            vars(trainer).pop("tokenizer", None)
            trainer.processing_class = tokenizer
            _say(trainer)
        else:
            vars(trainer)["tokenizer"] = tokenizer

    def __delete__(self, trainer: Any) -> None:
        vars(trainer).pop("tokenizer", None)


def _say(trainer: Any) -> None:
    messages.say_once(f"{type(trainer).__name__}.tokenizer is processing_class from transformers 5.0.")


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    from compatfix.legacy import arguments, renames

    trainer_class, rows = trainer_module.Trainer, renames.in_this_release(renames.TRAINER)
    arguments.in_every_subclass(patcher, trainer_class, lambda init: arguments.renaming(rows, init))
    patcher.wrap(
        trainer_class, "train", arguments.renaming(renames.in_this_release(renames.TRAIN), trainer_class.train)
    )
    patcher.set(trainer_class, "tokenizer", _Tokenizer())


FIX = Fix(
    id="old-trainer-arguments",
    severity="crash",
    summary="Trainer(tokenizer=...) and trainer.tokenizer are gone.",
    symptom="\"Trainer.__init__() got an unexpected keyword argument 'tokenizer'\", or \"'Trainer' object has no "
    "attribute 'tokenizer'\".",
    remedy="Both stand for processing_class, in Seq2SeqTrainer and other subclasses too.",
    upstream=source("transformers", "5.0.0", "trainer.py"),
    affects=({"transformers": Span("5.0.0")},),
    hooks=(Hook("transformers.trainer", _patch),),
    kind=OLD_CODE,
)
