"""Load a user's model whose _init_weights writes in place."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    model = folders.OwnModel(transformers.LlamaConfig())
    lost = folders.changed(model, folders.OwnModel.from_pretrained(folders.saved(model)))
    return Finding(bool(lost), f"{', '.join(lost) or 'no tensor'} is randomly reinitialized")
