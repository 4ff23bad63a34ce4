"""Ask Trainer which of a Mistral's weights decay."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import models, training


def probe() -> Finding:
    model = models.build("MistralForCausalLM", transformers.MistralConfig(**models.TEXT))
    norms = [name for name in training.trainer_for(model, None).get_decay_parameter_names(model) if "norm" in name]
    return Finding(bool(norms), f"{len(norms)} of 3 norms decay")
