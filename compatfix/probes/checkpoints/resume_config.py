"""Load a checkpoint whose config has a layer type that only its own class knows."""

from __future__ import annotations

from compatfix.probes import Finding, crashes
from compatfix.probes.kit import folders, models, training


def probe() -> Finding:
    model = models.Plain()
    folder = folders.written(model.state_dict(), {"num_hidden_layers": 1, "layer_types": ["own_attention"]})
    trainer = training.trainer_for(model, None)
    return crashes(lambda: trainer._load_from_checkpoint(folder), "entries must be in", "the checkpoint loads")
