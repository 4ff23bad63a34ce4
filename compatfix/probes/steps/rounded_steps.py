"""Two epochs of seven batches, over four accumulation steps."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import data, models, training


def probe() -> Finding:
    trainer = training.trainer_for(models.Plain(), data.tokens(14), gradient_accumulation_steps=4, num_train_epochs=2)
    trainer.train()
    return Finding(trainer.state.epoch < 1.99, f"training ends at epoch {trainer.state.epoch:.2f} of 2")
