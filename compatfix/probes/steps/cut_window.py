"""Stop the first epoch after two micro-batches of four, and count the rows that the next step has a gradient for."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


class _Cuts(transformers.TrainerCallback):
    seen = 0

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.seen += 1
        control.should_epoch_stop = self.seen == 2


class _Onwards(transformers.Trainer):
    def get_train_dataloader(self) -> Any:
        """Twelve batches of one token each, which a second epoch does not begin again."""
        rows = ({name: value[None, :1] for name, value in row.items()} for row in data.tokens(12))
        return type("Loader", (), {"__iter__": lambda _: (row for row in iter(lambda: next(rows, None), None))})()


def probe() -> Finding:
    options = {"gradient_accumulation_steps": 4, "max_steps": 1}
    (step,) = training.record(models.Plain(), data.tokens(1), _Onwards, {"callbacks": [_Cuts()]}, **options)
    held = int(step.gradient.view(data.WORDS, -1).any(1).sum())
    return Finding(held > 4, f"a step of 4 micro-batches has the gradient of {held}")
