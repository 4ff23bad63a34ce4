"""The cost of a training step: time, compiled graphs, reads from the device, and memory."""

from __future__ import annotations

import gc
import logging
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import compatfix
from compatfix.probes.kit import data, models, training

from . import Figure


def _train(
    model: Any, rows: Any, patched: bool, at_each_step: Callable[[], None] = lambda: None, **options: Any
) -> None:
    class EachStep(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            at_each_step()

    compatfix.apply() if patched else compatfix.revert()
    options = {"gradient_accumulation_steps": 4, "max_grad_norm": 1.0, "logging_steps": 500, **options}
    training.trainer_for(model, rows, parts={"callbacks": [EachStep()]}, **options).train()


def _time_ratio(name: str, model: Any, rows: Any, rounds: int, target: float, **options: Any) -> Figure:
    def seconds(patched: bool) -> float:
        stamps: list[float] = []
        _train(model, rows, patched, lambda: stamps.append(time.perf_counter()), learning_rate=0.0, **options)
        return statistics.median(later - earlier for earlier, later in zip(stamps, stamps[1:]))

    # The order alternates, so that a drift in the machine's speed falls on both sides.
    pairs = [{patched: seconds(patched) for patched in (n % 2 == 0, n % 2 == 1)} for n in range(rounds)]
    ratio = statistics.median(pair[True] / pair[False] for pair in pairs)
    stock = statistics.median(pair[False] for pair in pairs)
    return Figure(f"a step of {name}", f"{ratio:.3f}× ({stock * 1000:.1f} ms)", f"at most {target}×", ratio <= target)


class _Reads(TorchDispatchMode):  # type: ignore[misc]
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*args, **(kwargs or {}))


def _counts(patched: bool) -> tuple[int, int, int]:
    rows, counters = data.tokens(40, ragged=True), torch._dynamo.utils.counters
    with _Reads() as reads:
        _train(models.llama(), rows, patched, max_steps=10, logging_steps=1)
    torch._dynamo.reset()
    counters.clear()
    _train(models.llama(), rows, patched, max_steps=10, torch_compile=True, torch_compile_backend="aot_eager")
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), reads.count


def _growth(patched: bool) -> int:
    """Python's allocated blocks, which every tensor holds some of, from step 200 to step 2,200."""
    blocks, steps = [], iter(range(1, 9999))

    def note() -> None:
        if next(steps) in (200, 2200):
            gc.collect()
            blocks.append(sys.getallocatedblocks())

    _train(models.llama(), data.tokens(40, ragged=True), patched, note, max_steps=2200, logging_strategy="no")
    return blocks[1] - blocks[0]


def figures() -> Iterator[Figure]:
    """All of them."""
    logging.getLogger("compatfix").setLevel(logging.ERROR)
    rows = data.tokens(400, ragged=True)
    yield _time_ratio("a one-layer Llama of width 16", models.llama(), rows, 30, 1.05, max_steps=30)
    yield _time_ratio("a one-layer masked BERT of width 16", models.bert("ForMaskedLM"), rows, 30, 1.05, max_steps=30)
    gpt2 = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    text = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50_000, (40, 32))]
    yield _time_ratio("distilgpt2", gpt2, text, 10, 1.01, max_steps=4, gradient_accumulation_steps=2)
    for name, stock, patched in zip(
        ("compiled graphs", "graph breaks", "`.item()` and `bool()` reads"), _counts(False), _counts(True)
    ):
        yield Figure(f"{name} in 10 steps", f"{patched} against {stock}", "none added", patched <= stock)
    stock, patched = _growth(False), _growth(True)
    result = f"{patched:+} blocks against {stock:+}"
    yield Figure("memory held after 2,000 more steps", result, "under 0.1 block a step added", patched - stock < 200)
