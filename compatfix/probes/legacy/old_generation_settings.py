"""Force the first generated token through the model's config, generate, and save."""

from __future__ import annotations

import torch

from compatfix.probes import Finding, any_of, crash
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    model, rows = models.llama(), list[list[int]]()
    model.config.forced_bos_token_id = 9
    prompt = torch.tensor([[4]])
    refusal = crash(lambda: rows.extend(model.generate(prompt, max_new_tokens=1).tolist()), "modified the pretrained")
    faults = {
        "generating": refusal or (None if rows == [[4, 9]] else f"{rows}, without the forced 9"),
        "saving": crash(lambda: folders.saved(model), "generation parameters are set"),
    }
    return any_of(faults, "the forced token is generated, and the model is saved")
