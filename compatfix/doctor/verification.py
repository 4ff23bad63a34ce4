"""Runs probes in child processes. This module itself imports nothing heavy."""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from compatfix.core import catalogue
from compatfix.core.fix import Fix
from compatfix.core.versions import OPTIONAL

BROKEN, FINE, INCONCLUSIVE = "broken", "fine", "inconclusive"
UNPATCHED, PATCHED = "unpatched", "patched"
TIME_LIMIT = 180.0  # seconds for one probe; the import gets as long again

# On macOS the system's libraries can crash in a child that was forked after they started threads.
FORK_IS_SAFE = sys.platform == "linux"

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "USE_TF": "0",
    "CUDA_VISIBLE_DEVICES": "",
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": "1",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# A launcher's settings would make a probe join the user's job.
_DROPPED = ("COMPATFIX_", "ACCELERATE_", "FSDP_", "MASTER_", "RANK", "LOCAL_", "WORLD_SIZE", "PMI_", "OMPI_", "XLA_")


class Task(NamedTuple):
    """One run of one probe. `probe` names its module."""

    fix_id: str
    mode: str
    probe: str
    needs: tuple[str, ...] = ()

    @classmethod
    def of(cls, fix: Fix, mode: str) -> Task:
        """The run of a fix's own probe."""
        return cls(fix.id, mode, catalogue.PROBES[fix.id], tuple(name for name in fix.packages if name in OPTIONAL))


class Result(NamedTuple):
    """How a task came out, and what it measured."""

    task: Task
    verdict: str
    measured: str


def run(
    tasks: Iterable[Task], time_limit: float = TIME_LIMIT, python: str = sys.executable, fork: bool = FORK_IS_SAFE
) -> Iterator[Result]:
    """One result for every task. With `fork`, those that need the same optional packages share one import."""
    groups: dict[tuple[str, ...], list[Task]] = {}
    for task in tasks:
        groups.setdefault(task.needs, []).append(task)
    for waiting in groups.values():
        while waiting:
            for result in _serve(waiting[:] if fork else waiting[:1], time_limit, python, fork):
                waiting.remove(result.task)
                yield result


def _environment(scratch: str) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_DROPPED)}
    # torch_xla needs libpython, which is not on the loader's path everywhere.
    libraries = filter(None, [environment.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR")])
    paths = {"LD_LIBRARY_PATH": os.pathsep.join(libraries), "TMPDIR": scratch, "TEMP": scratch}
    if "PYTHONPATH" in environment:  # the child runs in another folder
        paths["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, environment["PYTHONPATH"].split(os.pathsep)))
    return {**environment, **_ENVIRONMENT, **paths}


def _serve(tasks: list[Task], time_limit: float, python: str, fork: bool) -> Iterator[Result]:
    """Results in order, up to and including the task at which the child process is lost."""
    request = json.dumps({"tasks": tasks, "time_limit": time_limit, "fork": fork})
    # The package is found by its place and added last, so that the interpreter's own packages come first.
    home = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({home!r}); from compatfix.probes import server; server.main()"
    lines: queue.Queue[str] = queue.Queue()
    with tempfile.TemporaryDirectory(prefix="compatfix-") as scratch, open(Path(scratch, "errors"), "w+") as errors:
        child = subprocess.Popen(
            [python, "-c", start, request],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            cwd=scratch,
            env=_environment(scratch),
            start_new_session=True,
        )
        threading.Thread(target=_pump, args=(child.stdout, lines), daemon=True).start()
        try:
            for task in tasks:
                try:
                    line = lines.get(timeout=time_limit + TIME_LIMIT)
                except queue.Empty:
                    yield Result(task, INCONCLUSIVE, "the process that runs the probes stopped answering")
                    return
                if not line:
                    errors.seek(0)
                    last = (errors.read().strip().splitlines() or ["no message"])[-1]
                    yield Result(task, INCONCLUSIVE, f"the process that runs the probes ended: {last}")
                    return
                yield Result(task, *json.loads(line))
        finally:
            child.send_signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(5)
            child.kill()
            child.wait()


def _pump(stream: IO[str], lines: queue.Queue[str]) -> None:
    with stream:
        for line in stream:
            if line.startswith('["'):
                lines.put(line)
    lines.put("")
