"""Make a tokenizer of 2023, and pad a batch with it."""

from __future__ import annotations

from compatfix.probes import Finding, crash
from compatfix.probes.kit import published


def probe() -> Finding:
    ids: list[list[int]] = []
    symptoms = ("padding_side", "has no attribute")
    if error := crash(lambda: ids.extend(published.OldTokenizer()(["ab", "c"], padding=True).input_ids), *symptoms):
        return Finding(True, error)
    return Finding(ids != [[1, 2, 3], [1, 4, 0]], f"the ids are {ids}")
