"""The wall time of `doctor` and `doctor --verify`."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from . import Figure


def _paired(rounds: int, *commands: list[str]) -> list[float]:
    """Each command's median seconds, taking turns, after one round that is not counted."""

    def seconds(command: list[str]) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    times = [[seconds(command) for command in commands] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:])]


def figures() -> Iterator[Figure]:
    """Both commands, each against its yardstick."""
    doctor = [sys.executable, "-m", "compatfix", "doctor"]
    ours, theirs = _paired(11, doctor, [str(Path(sys.executable).with_name("transformers")), "env"])
    result = f"{theirs / ours:.0f}× faster ({ours:.2f} s against {theirs:.1f} s)"
    yield Figure("`doctor` against `transformers env`", result, "at least 20×", theirs / ours >= 20)
    ours, theirs = _paired(1, [*doctor, "--verify"], [sys.executable, "-c", "from transformers import Trainer"])
    result = f"{ours / theirs:.1f}× ({ours:.1f} s against {theirs:.1f} s)"
    yield Figure("`doctor --verify` against one import of Trainer", result, "at most 10×", ours / theirs <= 10)
