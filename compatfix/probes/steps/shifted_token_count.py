"""One step without accumulation against plain PyTorch, for losses that shift and one that does not."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, models
from compatfix.probes.kit.training import against_one_batch, next_token, same_position


class _KeepsTheCount(transformers.Trainer):
    """4.47.0 and 4.48.0 count wrongly too, but lose the count on its way to the loss unless it is passed on."""

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        self.count = num_items_in_batch
        return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        return super().compute_loss(model, inputs, return_outputs, self.count)


def probe() -> Finding:
    rows = data.tokens(2, ragged=True)
    cls = _KeepsTheCount if models.has_shared_losses() else None
    faults = {
        "Llama": against_one_batch(models.llama(), rows, next_token, cls=cls),
        "GPT-2": against_one_batch(models.gpt2(), rows, next_token, cls=cls),
    }
    if models.has_shared_losses():
        faults["a tagger"] = against_one_batch(models.own_model("OwnForTokenClassification"), rows, same_position)
    return any_of(faults, "gradient and logged loss x1.000")
