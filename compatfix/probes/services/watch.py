"""Train with an optimizer that was made before the head was replaced, and see whether anything names the head."""

from __future__ import annotations

import logging
import logging.handlers

import torch

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    heard = logging.handlers.BufferingHandler(10_000)
    for name in ("compatfix", "transformers"):
        logging.getLogger(name).addHandler(heard)
    model = models.llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.lm_head = torch.nn.Linear(16, data.WORDS, bias=False)
    before = model.lm_head.weight.clone()
    training.trainer_for(model, data.tokens(2), parts={"optimizers": (optimizer, None)}, max_steps=1).train()
    still, told = torch.equal(before, model.lm_head.weight), any("lm_head" in one.getMessage() for one in heard.buffer)
    return Finding(
        still and not told, f"the head {'stays' if still else 'moves'}, {'with' if told else 'without'} a warning"
    )
