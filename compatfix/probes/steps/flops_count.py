"""Count how often the model's tree is walked between two steps."""

from __future__ import annotations

from typing import Any

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    model, walks = models.llama(), [0]
    named_modules = model.named_modules

    def counted(*args: Any, **kwargs: Any) -> Any:
        walks[-1] += 1
        return named_modules(*args, **kwargs)

    class Marks(transformers.TrainerCallback):
        def on_substep_end(self, *args: Any, **kwargs: Any) -> None:
            walks.append(0)

    model.named_modules = counted
    options: dict[str, Any] = {"gradient_accumulation_steps": 4, "max_steps": 1, "parts": {"callbacks": [Marks()]}}
    training.trainer_for(model, data.tokens(8), **options).train()
    return Finding(walks[2] > 0, f"{walks[2]} walks of the model in one micro-batch")
