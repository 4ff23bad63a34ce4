"""What `apply()` and its hooks add to importing Trainer, timed inside the process."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from . import Figure

_LOADED = "import json, sys; {}; print(json.dumps(list(sys.modules)))"
_SCRIPT = """
import importlib, json, sys, time
ballast = [[] for _ in range(int(sys.argv[1]))]  # moves the garbage collector's passes, or one would always hit a hook
start = time.process_time()
for name in sys.argv[2:]:
    importlib.import_module(name)
shared = time.process_time() - start
start = time.process_time()
import compatfix
from compatfix.core import activation
on_import, in_hooks = activation._on_import, []
def timed(*args):
    began = time.process_time()
    on_import(*args)
    in_hooks.append(time.process_time() - began)
activation._on_import = timed
compatfix.apply()
import compatfix.legacy.names  # loaded outside any hook, by the first name that transformers fails to find
applied = time.process_time()
from transformers import Trainer
imported = time.process_time()
assert compatfix.status()["gradient-accumulation"].state == "applied"
activation._happen("transformers.trainer:Trainer.__init__")
first_use = time.process_time() - imported
print(json.dumps([applied - start + sum(in_hooks), shared + imported - applied - sum(in_hooks), first_use]))
"""


def _python(script: str, *words: str) -> Any:
    return json.loads(subprocess.check_output([sys.executable, "-c", script, *words], stderr=subprocess.DEVNULL))


def figures() -> Iterator[Figure]:
    """The median of 7 fresh processes. Modules that Trainer loads anyway, such as `logging`, count as its."""
    trainers = set(_python(_LOADED.format("from transformers import Trainer")))
    needed = _python(_LOADED.format("import compatfix; compatfix.apply()"))
    shared = [name for name in needed if name in trainers and not name.startswith(("_", "wrapt", "typing."))]
    runs = [_python(_SCRIPT, str(objects), *shared) for objects in range(0, 7700, 1100)]
    share, ours, theirs, first_use = map(statistics.median, zip(*((run[0] / run[1], *run) for run in runs)))
    result = f"{share:.2%} ({ours * 1000:.0f} ms on {theirs:.1f} s)"
    name = "`import compatfix`, `apply()` and its hooks, of importing Trainer"
    yield Figure(name, result, "at most 1%", share <= 0.01)
    yield Figure("loading the training fixes, with the first Trainer", f"{first_use * 1000:.0f} ms", "none", True)
