"""What the fixes add to `from_pretrained`."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Iterator
from typing import Any

import transformers

import compatfix

from . import Figure

_NAME, _TURNS, _TARGET = "distilbert/distilgpt2", 150, 1.02


def _seconds(loader: Any, patched: bool) -> float:
    compatfix.apply() if patched else compatfix.revert()
    gc.collect()
    start = time.perf_counter()
    loader.from_pretrained(_NAME, local_files_only=True)
    return time.perf_counter() - start


def figures() -> Iterator[Figure]:
    """Stock and patched loads take turns in one process, from files that are already in memory."""
    transformers.utils.logging.disable_progress_bar()
    for part, loader in (("model", transformers.AutoModelForCausalLM), ("tokenizer", transformers.AutoTokenizer)):
        loader.from_pretrained(_NAME)
        gc.freeze()
        orders = [(False, True) if turn % 2 else (True, False) for turn in range(_TURNS)]
        turns = [{patched: _seconds(loader, patched) for patched in order} for order in orders]
        ratio = statistics.median(turn[True] / turn[False] for turn in turns)
        result = f"{ratio:.3f}× ({statistics.median(turn[False] for turn in turns) * 1000:.0f} ms)"
        yield Figure(f"`from_pretrained` of distilgpt2's {part}", result, f"at most {_TARGET}×", ratio <= _TARGET)
