"""Train under FSDP in bf16, and see which count reaches the loss."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, ranks, training


def _counts() -> tuple[float, float]:
    model, given, drawn = models.llama(), [], []
    arguments = training.arguments(per_device_train_batch_size=37, max_steps=1, bf16=True)
    ranks.as_if_on_gpus(FSDP_VERSION="1")

    class Noting(transformers.Trainer):
        def training_step(self, model: Any, inputs: Any, count: Any = None) -> Any:
            drawn.append(count)
            return super().training_step(model, inputs, count)

    model.register_forward_pre_hook(
        lambda _, args, kwargs: given.append(kwargs["num_items_in_batch"]), with_kwargs=True
    )
    Noting(model=model, args=arguments, train_dataset=data.tokens(74), data_collator=data.collate).train()
    return float(drawn[0]), float(given[0])


def probe() -> Finding:
    if not hasattr(transformers.Trainer, "_get_num_items_in_batch"):
        return Finding(False, "this release hands out a whole number, or none")
    count = training.trainer_for(models.llama(), None)._get_num_items_in_batch([data.collate(data.tokens(1))], "cpu")
    if not count.is_floating_point():
        return Finding(False, f"num_items_in_batch is {count.dtype}, which FSDP does not cast")
    from accelerate import PartialState
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    PartialState._reset_state()
    drawn, given = ranks.on_two_ranks(_counts)
    return Finding(drawn != given, f"the model was given {given:g} for {drawn:g} tokens")
