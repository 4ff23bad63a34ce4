"""The child process of `verification`: imports Trainer once, and forks for each probe.

Every probe so starts from an unpatched, unused stack, and one that crashes or hangs takes no other with it. Where
a fork is not safe, it is started anew for each probe, and spawns the ranks of one that needs two.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import select
import signal
import socket
import sys
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import compatfix
from compatfix.core import catalogue, versions
from compatfix.core.fix import CLASH
from compatfix.doctor.verification import BROKEN, FINE, INCONCLUSIVE, PATCHED, Task

_RANKS = f"{__package__}.kit.ranks"
_SHARED = (
    "transformers.trainer",
    "torch._dynamo",
    "transformers.models.llama.modeling_llama",
    "transformers.models.bert.modeling_bert",
    f"{__package__}.kit",
    "compatfix.core.activation",
)


def main() -> None:
    """Answer the request in argv with one line of JSON a task."""
    request = json.loads(sys.argv.pop(1))
    tasks = [Task(*fields) for fields in request["tasks"]]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    _prepare(tasks[0])
    if request["fork"] and "torch_xla" not in tasks[0].needs:
        for module in _SHARED:
            with contextlib.suppress(Exception):  # each probe will meet the error again, and report it
                importlib.import_module(module)
        gc.freeze()
    for task in tasks:
        limit = request["time_limit"]
        answer = _forked(task, limit) if request["fork"] else _answer(task, partial(_on_spawned_ranks, task, [], limit))
        print(answer, file=answers)


def _prepare(task: Task) -> None:
    warnings.simplefilter("ignore")
    compatfix.revert()  # under `compatfix run` it has been applied
    for package in set(versions.OPTIONAL) - set(task.needs):
        sys.modules[package] = None  # type: ignore[assignment]  # so that Trainer neither imports nor uses it


def _answer(task: Task, on_two_ranks: Callable[..., Any] | None = None) -> str:
    try:
        # A clash between packages would stop every other probe before it reached its own bug.
        # One that brings other fixes with it could hide a bug of transformers, so it is only for another package's.
        clashes = [
            fix.id
            for fix in catalogue.records().values()
            if fix.kind == CLASH and (not fix.requires or (task.needs and compatfix.status()[fix.id].affected))
            if task.fix_id not in catalogue.with_requirements([fix.id])
        ]
        compatfix.apply(only=None if task.mode == PATCHED else clashes)
        probe = importlib.import_module(task.probe)
        if on_two_ranks and _RANKS in sys.modules:
            vars(sys.modules[_RANKS])["on_two_ranks"] = on_two_ranks
        broken, measured = probe.probe()
        return json.dumps([BROKEN if broken else FINE, measured])
    except Exception as error:
        first_line = (str(error).strip().splitlines() or [""])[0]
        return json.dumps([INCONCLUSIVE, f"{type(error).__name__}: {first_line[:200]}"])


def _on_spawned_ranks(task: Task, earlier: list[Any], time_limit: float, action: object, *rest: object) -> Any:
    """Stands for `on_two_ranks`. An action cannot be pickled, so each rank runs the probe again, up to this call."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in range(2)]
    ranks = [context.Process(target=_as_rank, args=(task, earlier, one, port, pipes[one][1])) for one in range(2)]
    try:
        for rank, (_, sending) in zip(ranks, pipes):
            rank.start()
            sending.close()
        results, waiting = {}, [receiving for receiving, _ in pipes]
        while waiting:
            ready: Any = wait(waiting, time_limit)
            if not ready:
                raise TimeoutError("the ranks did not finish")
            failed, results[ready[0]] = ready[0].recv()
            if failed:
                raise RuntimeError(results[ready[0]])
            waiting.remove(ready[0])
        earlier.append(results[pipes[0][0]])
        return earlier[-1]
    finally:
        for rank in (one for one in ranks if one.pid):
            rank.kill()
            rank.join()


def _as_rank(task: Task, earlier: list[Any], rank: int, port: int, answer: Any) -> None:
    def on_two_ranks(action: Callable[[], Any], *_: object) -> Any:
        return earlier.pop(0) if earlier else sys.modules[_RANKS]._rank(rank, port, action, answer)

    _prepare(task)
    answer.send((True, _answer(task, on_two_ranks)))  # reached only if the probe failed before its call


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
