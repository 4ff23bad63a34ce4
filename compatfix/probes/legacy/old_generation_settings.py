"""Set the length of what is generated on the model's config, generate, and save."""

from __future__ import annotations

import torch

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    model, lengths = models.llama(), list[int]()
    model.config.min_length = model.config.max_length = 5
    refusal = crash(lambda: lengths.append(model.generate(torch.tensor([[4]])).shape[1]), "modified the pretrained")
    faults = {
        "generating": refusal or (None if lengths == [5] else f"{lengths[0]} tokens, not 5"),
        "saving": crash(lambda: folders.saved(model), "generation parameters are set"),
    }
    return any_of(faults, "5 tokens are generated, and the model is saved")
