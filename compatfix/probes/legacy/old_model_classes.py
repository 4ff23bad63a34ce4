"""Save and load a model that has a list of tied keys, and that ties them without `post_init`."""

from __future__ import annotations

import tempfile
from typing import Any

import torch
import transformers

from compatfix.probes import Finding, crash


class Old(transformers.PreTrainedModel):
    config_class = transformers.BertConfig
    _tied_weights_keys = ["head.weight"]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.table, self.head = torch.nn.Embedding(4, 2), torch.nn.Linear(2, 4, bias=False)
        self.tie_weights()

    def get_input_embeddings(self) -> Any:
        return self.table

    def get_output_embeddings(self) -> Any:
        return self.head


def _keeps_its_head() -> bool:
    model = Old(transformers.BertConfig())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = Old.from_pretrained(folder)
    return loaded.head.weight is loaded.table.weight and torch.equal(loaded.head.weight, model.table.weight)


def probe() -> Finding:
    kept: list[bool] = []
    error = crash(lambda: kept.append(_keeps_its_head()), "tied_weights_keys", "'list' object has no attribute")
    if error or not kept[0]:
        return Finding(True, error or "the loaded output embeddings differ from the saved input embeddings")
    return Finding(False, "the embeddings stay tied after saving and loading")
