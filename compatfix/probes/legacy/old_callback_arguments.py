"""Train with a callback that takes `tokenizer`, as callbacks did up to 4.45."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.core import functions
from compatfix.probes import Finding, crash
from compatfix.probes.kit import data, models, training


class Old(transformers.TrainerCallback):
    got: Any = None

    def on_train_begin(self, args: Any, state: Any, control: Any, tokenizer: Any, **kwargs: Any) -> None:
        self.got = tokenizer


def probe() -> Finding:
    tokenizer, callback = object(), Old()
    renamed = "processing_class" in functions.signature(transformers.Trainer.__init__).parameters
    parts = {"callbacks": [callback], "processing_class" if renamed else "tokenizer": tokenizer}
    trainer = training.trainer_for(models.llama(), data.tokens(2), parts=parts, max_steps=1)
    error = crash(trainer.train, "'tokenizer'")
    if error or callback.got is not tokenizer:
        return Finding(True, error or f"the callback gets {callback.got!r} for the tokenizer")
    return Finding(False, "the callback gets the trainer's tokenizer")
