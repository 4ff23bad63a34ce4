"""What `apply()` and its hooks add to importing Trainer, timed inside the process."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator

from . import Figure

_SCRIPT = """
import json, time
start = time.perf_counter()
import compatfix
from compatfix import activation
on_import, in_hooks = activation._on_import, []
def timed(*args):
    began = time.perf_counter()
    on_import(*args)
    in_hooks.append(time.perf_counter() - began)
activation._on_import = timed
compatfix.apply()
applied = time.perf_counter()
from transformers import Trainer
assert compatfix.status()["gradient-accumulation"].state == "applied"
print(json.dumps([applied - start + sum(in_hooks), time.perf_counter() - applied - sum(in_hooks)]))
"""


def figures() -> Iterator[Figure]:
    """The median of five fresh processes, after one that warms the caches."""
    runs = [
        json.loads(subprocess.check_output([sys.executable, "-c", _SCRIPT], stderr=subprocess.DEVNULL))
        for _ in range(6)
    ]
    share, ours, theirs = map(statistics.median, zip(*((ours / theirs, ours, theirs) for ours, theirs in runs[1:])))
    result = f"{share:.1%} ({ours * 1000:.0f} ms on {theirs:.1f} s)"
    yield Figure(
        "`import compatfix`, `apply()` and its hooks, of importing Trainer", result, "at most 2%", share <= 0.02
    )
