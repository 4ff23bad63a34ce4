"""Assign a function and a module, and see which loss the model then computes."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import models


class _Parser(transformers.PreTrainedModel):
    config_class = transformers.BertConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.loss_function = torch.nn.L1Loss()

    def forward(self, logits: Any, labels: Any) -> Any:
        return self.loss_function(logits, labels)


def probe() -> Finding:
    model, parser, losses = models.llama(), _Parser(transformers.BertConfig()), []
    refused = crash(lambda: setattr(model, "loss_function", abs), "no setter", "can't set attribute")
    ignored = crash(lambda: losses.append(parser(torch.ones(2), torch.zeros(2))), "vocab_size")
    faults = {
        "a function": refused or (None if model.loss_function is abs else "ignored"),
        "a module": ignored or (None if losses == [1] else "ignored"),
    }
    return any_of(faults, "an assigned function and an assigned module are both used")
