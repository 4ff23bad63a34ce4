"""Load a model whose keys have DDP's prefix."""

from __future__ import annotations

from compatfix.probes import Finding
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    model = models.llama()
    for weight in model.parameters():
        weight.data += 1
    folder = folders.written(
        {f"module.{name}": one for name, one in model.state_dict().items()}, model.config.to_dict()
    )
    lost = folders.changed(model, type(model).from_pretrained(folder))
    return Finding(bool(lost), f"{len(lost)} of {len(model.state_dict())} tensors are not loaded")
