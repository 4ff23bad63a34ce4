"""The cost of a training step: time, compiled graphs, reads from the device, and memory."""

from __future__ import annotations

import ctypes
import gc
import logging
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import peft
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import compatfix
from compatfix.probes.kit import data, models, training

from . import Figure, ratio_of

_WATCHED = 3  # the first steps, in which the plan is made and the watch looks
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # glibc's codes


def _train(
    model: Any, rows: Any, patched: bool, at_each_step: Callable[[], None] = lambda: None, **options: Any
) -> None:
    class EachStep(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            at_each_step()

    compatfix.apply() if patched else compatfix.revert()
    options = {"gradient_accumulation_steps": 4, "max_grad_norm": 1.0, "logging_steps": 500, **options}
    training.trainer_for(model, rows, parts={"callbacks": [EachStep()]}, **options).train()


def _take_turns(pipe: Any, make: Callable[[], Any], rows: Any, patched: bool, options: dict[str, Any]) -> None:
    """Train in this process, one step each time that the other end asks, and answer with its processor time."""
    started = time.process_time()

    def report_and_wait() -> None:
        nonlocal started
        pipe.send(time.process_time() - started)
        pipe.recv()
        started = time.process_time()

    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    # Keep freed memory. Faulting in each large gradient's pages anew costs one process more than another.
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    _train(make(), rows, patched, report_and_wait, max_steps=10**6, learning_rate=0.0, **options)


def _turns(make: Any, rows: Any, pairs: int, steps: int, **options: Any) -> list[list[dict[bool, float]]]:
    """An unpatched and a patched process take steps in turns on one core, so a drift in its speed falls on both."""
    context, times = multiprocessing.get_context("fork"), []
    for pair in range(pairs):
        pipes = {patched: context.Pipe() for patched in (pair % 2 == 1, pair % 2 == 0)}  # each goes first in turn
        jobs = [context.Process(target=_take_turns, args=(pipes[one][1], make, rows, one, options)) for one in pipes]
        first = {}
        for job, (patched, (pipe, _)) in zip(jobs, pipes.items()):
            job.start()
            first[patched] = pipe.recv()
        later = [
            {one: pipes[one][0].send(None) or pipes[one][0].recv() for one in pipes} for _ in range(1, _WATCHED + steps)
        ]
        times.append([first, *later])
        for job in jobs:
            job.kill()
            job.join()
    return times


def _first_steps(name: str, runs: list[list[dict[bool, float]]]) -> Figure:
    """What a run pays once, as a number of stock's steady steps. The first turn includes building the trainer."""
    steady = statistics.median(turn[False] for run in runs for turn in run[_WATCHED:])
    added = statistics.median(sum(turn[True] - turn[False] for turn in run[:_WATCHED]) for run in runs)
    result = f"{added / steady:.2f} steps ({added * 1000:.0f} ms)"
    return Figure(
        f"the plan and the {_WATCHED} watched steps of {name}, once a run", result, "at most 1 step", added <= steady
    )


def _time_ratio(name: str, runs: list[list[dict[bool, float]]], target: float | None = None) -> Figure:
    ratio, spread, result = ratio_of([run[_WATCHED:] for run in runs])
    if target is None:
        return Figure(f"a step of {name}", result, "none", True)
    return Figure(f"a step of {name}", result, f"at most {target}×, within the noise", ratio - spread <= target)


class _Reads(TorchDispatchMode):  # type: ignore[misc]
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


def _counts(patched: bool) -> tuple[int, int, int]:
    rows, counters = data.tokens(40, ragged=True), torch._dynamo.utils.counters
    so_far: list[int] = []
    with _Reads() as reads:
        _train(models.llama(), rows, patched, lambda: so_far.append(reads.count), max_steps=14, logging_steps=1)
    torch._dynamo.reset()
    counters.clear()
    _train(models.llama(), rows, patched, max_steps=10, torch_compile=True, torch_compile_backend="aot_eager")
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), so_far[-1] - so_far[-11]


def _growth(patched: bool) -> int:
    """Python's allocated blocks, which every tensor holds some of, from step 100 to step 2,100."""
    blocks, steps = [], iter(range(1, 9999))

    def note() -> None:
        if next(steps) in (100, 2100):
            gc.collect()
            blocks.append(sys.getallocatedblocks())

    _train(models.llama(), data.tokens(40, ragged=True), patched, note, max_steps=2100, logging_strategy="no")
    return blocks[1] - blocks[0]


def _lora() -> Any:
    """As many modules as the real model has. Its tensors are so small that the time is the host's."""
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets)
    return peft.get_peft_model(models.llama(num_hidden_layers=32), config)


def figures() -> Iterator[Figure]:
    """All of them."""
    logging.getLogger("compatfix").setLevel(logging.ERROR)
    rows = data.tokens(400, ragged=True)
    tiny = {"a one-layer Llama": models.llama, "a one-layer masked BERT": partial(models.bert, "ForMaskedLM")}
    for name, make in tiny.items():
        _train(make(), rows, False, max_steps=1)  # what a first run imports, the forks then share
        yield _time_ratio(f"{name} of width 16", _turns(make, rows, 20, 30))
    yield _time_ratio("a 7B Llama's modules with LoRA, at width 16", _turns(_lora, rows, 4, 8), 0.9)
    gpt2 = partial(transformers.AutoModelForCausalLM.from_pretrained, "distilbert/distilgpt2")
    text = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (40, 16))]
    runs = _turns(gpt2, text, 10, 10, gradient_accumulation_steps=2, optim="sgd")
    yield _time_ratio("distilgpt2", runs, 1.0)
    yield _first_steps("distilgpt2", runs)
    for name, stock, patched in zip(
        ("compiled graphs", "graph breaks", "`.item()` and `bool()` reads"), _counts(False), _counts(True)
    ):
        yield Figure(f"{name} in 10 steps", f"{patched} against {stock}", "none added", patched <= stock)
    stock, patched = _growth(False), _growth(True)
    result = f"{patched:+} blocks against {stock:+}"
    yield Figure("memory held after 2,000 more steps", result, "under 0.1 block a step added", patched - stock < 200)
