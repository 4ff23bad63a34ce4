"""Gives a model on transformers 4 the head that transformers 5 would have loaded from the same files."""

from __future__ import annotations

import sys

from compatfix.core.tensors import is_cast_of, is_whole
from compatfix.files.loading import Weights
from compatfix.files.loading.stored import Stored

_HEAD = "lm_head.weight"


def tie_if_missing(weights: Weights) -> Weights:
    """For a model whose config says untied, so that its output is not scaled."""
    if _HEAD in weights.missing:
        weights.model.lm_head.weight = weights.model.get_input_embeddings().weight
    return weights._replace(missing=weights.missing - {_HEAD})


def untie_if_saved(weights: Weights) -> bool:
    """Where the config says tied and the files hold a head that differs. Returns whether they do."""
    model, head = weights.model, weights.model.get_output_embeddings()
    if not is_whole(getattr(head, "weight", None)) or head.weight is not (table := model.get_input_embeddings()).weight:
        return False
    stored = Stored(weights.files)
    fitting = [name for name in stored.names if stored.shape(name) == head.weight.shape]
    heads = [name for name in fitting if f".{name}".endswith(f".{_HEAD}")]
    tables = [name for name in fitting if any(part in name for part in ("embed", "wte", "shared"))]
    if len(heads) != 1 or len(tables) != 1 or is_cast_of(stored.tensor(heads[0]), stored.tensor(tables[0])):
        return False
    table.weight.data = stored.tensor(tables[0]).to(table.weight, copy=True)
    head.weight = sys.modules["torch"].nn.Parameter(stored.tensor(heads[0]).to(table.weight, copy=True))
    for config in (model.config, getattr(model.config, "text_config", model.config)):
        config.tie_word_embeddings = (
            config.tie_word_embeddings and model.config.is_encoder_decoder
        )  # there it also scales
    return True
