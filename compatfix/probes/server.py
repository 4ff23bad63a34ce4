"""The child process of `verification`: imports Trainer once, and forks for each probe.

Every probe so starts from an unpatched, unused stack, and one that crashes or hangs takes no other with it.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import warnings

import compatfix
from compatfix.core import catalogue, versions
from compatfix.core.record import CLASH
from compatfix.doctor.verification import BROKEN, FINE, INCONCLUSIVE, PATCHED, Task

_SHARED = ("transformers.trainer", "torch._dynamo", "transformers.models.llama.modeling_llama", f"{__package__}.kit")


def main() -> None:
    """Answer the request in argv with one line of JSON a task."""
    request = json.loads(sys.argv.pop(1))
    tasks = [Task(*fields) for fields in request["tasks"]]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    warnings.simplefilter("ignore")
    compatfix.revert()  # under `compatfix run` it has been applied
    for package in set(versions.OPTIONAL) - set(tasks[0].needs):
        sys.modules[package] = None  # type: ignore[assignment]  # so that Trainer neither imports nor uses it
    if "torch_xla" not in tasks[0].needs:
        for module in _SHARED:
            with contextlib.suppress(Exception):  # each probe will meet the error again, and report it
                importlib.import_module(module)
        gc.freeze()
    for task in tasks:
        print(_forked(task, request["time_limit"]) if hasattr(os, "fork") else _answer(task), file=answers)


def _answer(task: Task) -> str:
    try:
        # A clash between packages would stop every other probe before it reached its own fault.
        clashes = [
            fix.id for fix in catalogue.FIXES if fix.kind == CLASH and not fix.requires and fix.id != task.fix_id
        ]
        compatfix.apply(only=None if task.mode == PATCHED else clashes)
        broken, measured = importlib.import_module(task.probe).probe()
        return json.dumps([BROKEN if broken else FINE, measured])
    except Exception as error:
        first_line = (str(error).strip().splitlines() or [""])[0]
        return json.dumps([INCONCLUSIVE, f"{type(error).__name__}: {first_line[:200]}"])


def _forked(task: Task, time_limit: float) -> str:
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.setpgid(0, 0)
            os.write(writing, _answer(task).encode())
        finally:
            os._exit(0)
    os.close(writing)
    try:
        if not select.select([reading], [], [], time_limit)[0]:
            return json.dumps([INCONCLUSIVE, f"no answer within {time_limit:g} s"])
        return os.read(reading, 1 << 16).decode() or json.dumps([INCONCLUSIVE, "the probe's process died"])
    finally:
        os.close(reading)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
