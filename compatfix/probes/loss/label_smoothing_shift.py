"""A smoothed step of a causal model whose class name Trainer does not know."""

from __future__ import annotations

from functools import partial

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


class Renamed(transformers.LlamaForCausalLM):
    """Like Llava, a decoder that is not in the causal-LM mapping."""


def probe() -> Finding:
    objective = partial(training.next_token, label_smoothing=0.1)
    model = Renamed(models.llama().config)
    fault = training.against_one_batch(model, data.tokens(2, prompt=1), objective, label_smoothing_factor=0.1)
    return Finding(bool(fault), fault or "gradient and logged loss x1.000")
