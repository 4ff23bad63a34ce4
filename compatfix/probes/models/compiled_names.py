"""Compile one layer of a model, save the model and load it."""

from __future__ import annotations

import tempfile

import torch

from compatfix.probes import Finding, crash
from compatfix.probes.kit import folders, models


def probe() -> Finding:
    model = models.llama()
    layer = model.model.layers[0]
    model.model.layers[0] = torch.compile(layer, backend="eager")
    folder = tempfile.mkdtemp()
    if error := crash(lambda: model.save_pretrained(folder), "_orig_mod"):  # some releases of accelerate raise
        return Finding(True, error)
    lost = folders.changed(layer, type(model).from_pretrained(folder).model.layers[0])
    return Finding(bool(lost), f"{len(lost)} tensors of the compiled layer are lost")
