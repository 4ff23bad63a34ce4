"""The memory that loading a checkpoint takes when its tensors must be converted."""

from __future__ import annotations

import logging
import multiprocessing
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import compatfix
from compatfix.probes.kit import models, training

from . import Figure


def _model() -> Any:
    return models.mixtral(hidden_size=512, intermediate_size=2048, num_hidden_layers=8)


def _save(folder: str, shard: str) -> None:
    _model().save_pretrained(folder, max_shard_size=shard)


def _resident(field: str) -> int:
    """Bytes, from Linux's account of this process."""
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_of_loading(folder: str) -> int:
    logging.getLogger("compatfix").setLevel(logging.ERROR)
    compatfix.apply()
    trainer = training.trainer_for(_model(), None)
    Path("/proc/self/clear_refs").write_text("5")  # starts the high-water mark again
    before = _resident("VmRSS")
    trainer._load_from_checkpoint(folder)
    return _resident("VmHWM") - before


def _in_a_new_process(function: Any, *args: str) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def figures() -> Iterator[Figure]:
    """A mixture of experts, whose saved tensors are stacked as they are loaded."""
    for name, shard in (("one file", "5GB"), ("shards", "70MB")):
        with tempfile.TemporaryDirectory() as folder:
            _in_a_new_process(_save, folder, shard)
            size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
            ratio = _in_a_new_process(_peak_of_loading, folder) / size
        result = f"{ratio:.2f}× the checkpoint ({size / 1e6:.0f} MB)"
        yield Figure(f"peak memory added by resuming a Mixtral from {name}", result, "at most 1.25×", ratio <= 1.25)
