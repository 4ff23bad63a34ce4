"""The wall time of `doctor`, on a stack and on a run, and of `doctor --verify`."""

from __future__ import annotations

import shutil
import statistics
import subprocess
import sys
import tempfile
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


def _runs(folder: Path, *sizes: int) -> list[str]:
    """Output folders with that many checkpoints: the last ones of one real run, so that the logs are alike."""
    script = (
        "import sys; from compatfix.probes.kit import data, models, training; "
        "training.trainer_for(models.llama(), data.tokens(8), output_dir=sys.argv[1], max_steps=int(sys.argv[2]), "
        "save_strategy='steps', save_steps=1).train()"
    )
    whole, steps = folder / "whole", max(sizes)
    subprocess.run([sys.executable, "-c", script, str(whole), str(steps)], check=True, capture_output=True)
    for size in sizes:
        for name in (f"checkpoint-{step}" for step in range(steps, steps - size, -1)):
            shutil.copytree(whole / name, folder / str(size) / name)
    return [str(folder / str(size)) for size in sizes]


def figures() -> Iterator[Figure]:
    """The commands, each against its yardstick."""
    doctor = [sys.executable, "-m", "compatfix", "doctor"]
    ours, theirs = _paired(5, doctor, [str(Path(sys.executable).with_name("transformers")), "env"])
    result = f"{theirs / ours:.0f}× faster ({ours:.2f} s against {theirs:.1f} s)"
    yield Figure("`doctor` against `transformers env`", result, "at least 15×", theirs / ours >= 15)
    with tempfile.TemporaryDirectory() as folder:
        many, few = _paired(21, *([*doctor, run] for run in _runs(Path(folder), 100, 10)))
    result = f"{many / few:.2f}× ({many:.3f} s against {few:.3f} s)"
    yield Figure("`doctor` on a run with 100 checkpoints against 10", result, "at most 1.2×", many / few <= 1.2)
    ours, theirs = _paired(1, [*doctor, "--verify"], [sys.executable, "-c", "from transformers import Trainer"])
    result = f"{ours / theirs:.1f}× ({ours:.1f} s against {theirs:.1f} s)"
    yield Figure("`doctor --verify` against one import of Trainer", result, "at most 10×", ours / theirs <= 10)
