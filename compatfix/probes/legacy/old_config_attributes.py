"""Read of a model's config what the code of 2023 reads."""

from __future__ import annotations

from compatfix.probes import Finding, crash
from compatfix.probes.kit import published


def probe() -> Finding:
    config, found = published.OldDecoder(published.OldConfig()).config, []

    def read() -> None:
        found.extend([config.rope_scaling, config.pad_token_id, config.max_length, config.is_decoder])

    error = crash(read, "has no attribute")
    return Finding(
        found != [None, None, 20, False], error or f"rope_scaling, pad_token_id, max_length, is_decoder: {found}"
    )
