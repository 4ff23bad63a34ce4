"""Load a user's model that has a non-persistent buffer."""

from __future__ import annotations

import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


def probe() -> Finding:
    model = folders.OwnModel(transformers.LlamaConfig())
    folder = folders.saved(model)
    loaded, wanted = (one.gated.gate.tolist() for one in (folders.OwnModel.from_pretrained(folder), model))
    return Finding(loaded != wanted, f"the buffer is {'as' if loaded == wanted else 'not what'} __init__ made it")
