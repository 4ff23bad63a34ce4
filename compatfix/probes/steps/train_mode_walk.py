"""Count the modules that are put into training mode in a micro-batch. Wrapping `train` would turn the fix off."""

from __future__ import annotations

import sys
from typing import Any

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    calls = [0]

    def count(frame: Any, event: str, value: object) -> None:
        calls[-1] += event == "call" and frame.f_code is torch.nn.Module.train.__code__

    class Marks(transformers.TrainerCallback):
        def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
            calls.append(0)
            sys.setprofile(count if len(calls) == 3 else None)

    options: dict[str, Any] = {"gradient_accumulation_steps": 4, "max_steps": 1, "parts": {"callbacks": [Marks()]}}
    training.trainer_for(models.llama(), data.tokens(8), **options).train()
    return Finding(calls[2] > 0, f"{calls[2]} modules are put into training mode again in one micro-batch")
