"""Accumulate with overrides that have the signatures of 4.45."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import data, models, training


class _OldLoss(transformers.Trainer):
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False) -> Any:
        return training.next_token(model, inputs)


class _OldStep(transformers.Trainer):
    def training_step(self, model: Any, inputs: Any) -> Any:
        loss = training.next_token(model, inputs)
        self.accelerator.backward(loss)
        return loss.detach() / self.args.gradient_accumulation_steps


def _fault(cls: type) -> str | None:
    found: list[str | None] = []
    case = (models.llama(), data.tokens(8), training.next_token)
    error = crash(
        lambda: found.append(training.against_one_batch(*case, cls=cls, gradient_accumulation_steps=4)),
        "num_items_in_batch",
        "positional arguments",
    )
    return "TypeError" if error else found[0]


def probe() -> Finding:
    faults = {"compute_loss": _fault(_OldLoss), "training_step": _fault(_OldStep)}
    return any_of(faults, "both overrides run, with gradient and logged loss x1.000")
