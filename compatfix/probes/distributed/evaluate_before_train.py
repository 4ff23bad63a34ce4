"""Evaluate first, then take a backward pass on two ranks, and compare their gradients."""

from __future__ import annotations

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import data, models, ranks, training


def _faults() -> dict[str, str | None]:
    import torch

    rows = data.tokens(4)
    trainer = training.trainer_for(models.llama(), rows, max_steps=1)
    trainer.evaluate(rows)
    trainer.train()
    wrapped = isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)

    accelerator = trainer.accelerator
    model = accelerator.prepare(accelerator.prepare_model(models.llama(), evaluation_mode=True))
    accelerator.backward(model(**data.collate(rows[accelerator.process_index :: 2])).loss)
    first, second = ranks.from_both(training.gradient_of(model.parameters()))
    apart = float((first - second).norm() / first.norm())
    return {
        "Trainer": None if wrapped else "trains without DDP",
        "a plain loop": f"the ranks' gradients are {apart:.0%} apart" if apart else None,
    }


def probe() -> Finding:
    return any_of(ranks.on_two_ranks(_faults), "the model is wrapped, and the ranks' gradients are equal")
