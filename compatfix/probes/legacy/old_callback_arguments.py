"""Train with a callback that takes `tokenizer`, as callbacks did up to 4.45."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import data, models, training


class Old(transformers.TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, tokenizer: Any, **kwargs: Any) -> None:
        """Being called is all that it needs."""


def probe() -> Finding:
    trainer = training.trainer_for(models.llama(), data.tokens(2), parts={"callbacks": [Old()]}, max_steps=1)
    return crashes(trainer.train, "'tokenizer'", "the callback gets its argument")
