"""`Trainer(tokenizer=)`, `trainer.tokenizer` and `train(model_path=)`, which 5.0 removed."""

from __future__ import annotations

import contextlib
from typing import Any

from compatfix.core import messages
from compatfix.core.calls import RAISES
from compatfix.core.fix import OLD_CODE, WITH_TRAINER, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.versions import Span
from compatfix.legacy import arguments, attributes, renames


def _patch(patcher: Patcher, trainer_module: Any) -> None:
    def read(trainer: Any, name: str) -> Any:
        """A descriptor would show in `dir(Trainer)`. What is assigned to the name is a plain attribute, and wins."""
        if name == "tokenizer" and "processing_class" in vars(trainer) and not hasattr(type(trainer), name):
            with contextlib.suppress(AttributeError):
                return attributes.as_stock(trainer_class, trainer, name)
            messages.say_once(f"transformers 5.0 renamed {type(trainer).__name__}.tokenizer. Use processing_class.")
            messages.helped(FIX.id, RAISES)
            return trainer.processing_class
        return attributes.as_stock(trainer_class, trainer, name)

    trainer_class, rows = trainer_module.Trainer, renames.in_this_release(renames.TRAINER)
    arguments.in_every_subclass(patcher, trainer_class, lambda _, init: arguments.renaming(patcher.name, rows, init))
    patcher.wrap(
        trainer_class,
        "train",
        arguments.renaming(patcher.name, renames.in_this_release(renames.TRAIN), trainer_class.train),
    )
    if "__getattr__" not in vars(trainer_class):
        patcher.set(trainer_class, "__getattr__", read)


FIX = Fix(
    id="old-trainer-arguments",
    severity="crash",
    summary="transformers removed Trainer(tokenizer=...) and trainer.tokenizer.",
    symptom="\"Trainer.__init__() got an unexpected keyword argument 'tokenizer'\", or \"'Trainer' object has no "
    "attribute 'tokenizer'\".",
    errors=[".__init__() got an unexpected keyword argument tokenizer", "object has no attribute tokenizer"],
    remedy="Both become aliases of processing_class, also in Seq2SeqTrainer and other subclasses.",
    upstream="https://github.com/huggingface/trl/issues/6168",
    affects=({"transformers": Span("5.0.0")},),
    bites_if=[["old-code"]],
    hooks=(Hook("transformers.trainer", _patch, when=WITH_TRAINER),),
    kind=OLD_CODE,
)
