"""What compatfix costs. Each figure is a ratio of two measurements from the same run."""

from __future__ import annotations

import statistics
from typing import NamedTuple


class Figure(NamedTuple):
    """A result, and whether it meets its target."""

    name: str
    result: str
    target: str
    met: bool


def ratio_of(pairs: list[list[dict[bool, float]]]) -> tuple[float, float, str]:
    """Patched against unpatched: the mean of the pairs' median ratios, two standard errors of it, and both in words.

    Two unpatched processes differ by a lasting percent or two, so the error is over the pairs, not over the turns.
    """
    ratios = [statistics.median(turn[True] / turn[False] for turn in turns) for turns in pairs]
    ratio, spread = statistics.fmean(ratios), 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    unpatched = statistics.median(turn[False] for turns in pairs for turn in turns)
    return ratio, spread, f"{ratio:.3f}× ± {spread:.3f} ({unpatched * 1000:.1f} ms)"
