"""Load a user's model from a checkpoint that lacks one of its parameters."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from compatfix.probes import Finding
from compatfix.probes.kit import folders


class Scaled(folders.OwnModel):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.zeros(64))
        torch.nn.init.uniform_(self.scale, 7.0, 8.0)


def probe() -> Finding:
    scale = Scaled.from_pretrained(folders.saved(folders.OwnModel(transformers.LlamaConfig()))).scale
    kept = bool(((scale >= 7) & (scale <= 8)).all())
    return Finding(not kept, f"the new parameter is {'as' if kept else 'not what'} __init__ made it")
