"""Read of a model's config what the code of 2023 reads."""

from __future__ import annotations

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import published


def probe() -> Finding:
    config = published.OldDecoder(published.OldConfig()).config
    wanted = {"rope_scaling": None, "pad_token_id": None, "max_length": 20, "is_decoder": False}
    found = {name: getattr(config, name, "missing") for name in wanted}
    wrong = {name: None if value == wanted[name] else str(value) for name, value in found.items()}
    return any_of(wrong, "each attribute has the value that it had in transformers 4")
