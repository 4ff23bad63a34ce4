"""Score four steps ever worse, and save every second."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import scoring


def probe() -> Finding:
    trainer = scoring.with_scores([0.9, 0.5, 0.3, 0.2], save_steps=2)
    trainer.train()
    step = round(-trainer.model.weight.item())
    return Finding(step != 2, f"the run ends with the weights of step {step}; the best checkpoint is that of step 2")
