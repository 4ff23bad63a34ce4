"""python -m benchmarks.releases PYTHON...: one fine-tune on each environment, with its fastest and slowest by phase.

Each environment needs TRL. The table goes to the standard output, and each run's own figures to the standard error.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

_SIZES, _SIDES = (2_000, 20_000), ("unpatched", "patched")
_TOO_SHORT = 0.005  # seconds; a ratio to less than this says nothing


def _fine_tune(python: str, size: int, side: str) -> dict[str, float]:
    root = str(Path(__file__).parents[1])
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": root}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [python, "-m", "benchmarks.fine_tune", str(size), side]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stderr}\nThe fine-tune failed with {python}.")
    answer = json.loads(done.stdout.splitlines()[-1])
    print(json.dumps({"texts": size, "side": side, **answer}), file=sys.stderr, flush=True)
    return dict(answer["seconds"])


def _spread(seconds: list[float]) -> str:
    fastest, slowest = min(seconds), max(seconds)
    return f"{fastest:.2f}-{slowest:.2f}" + (f" ({slowest / fastest:.1f}×)" if fastest >= _TOO_SHORT else "")


def main(pythons: list[str]) -> None:
    """Run each environment unpatched and then patched, so that a drift in the machine's speed falls on both."""
    runs: dict[tuple[int, str], list[dict[str, float]]] = {(size, side): [] for size in _SIZES for side in _SIDES}
    for python in pythons:
        for (size, side), results in runs.items():
            results.append(_fine_tune(python, size, side))
    print("| phase |", " | ".join(f"{size:,} {side}" for size, side in runs), "|")
    print("| --- " * (1 + len(runs)) + "|")
    for phase in runs[_SIZES[0], _SIDES[0]][0]:
        print(f"| {phase} |", " | ".join(_spread([one[phase] for one in results]) for results in runs.values()), "|")


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
