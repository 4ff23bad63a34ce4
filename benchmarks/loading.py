"""What the fixes add to `from_pretrained`."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import time
from collections.abc import Iterator
from typing import Any

import transformers

import compatfix

from . import Figure, ratio_of

_NAME, _PAIRS, _TARGET = "distilbert/distilgpt2", 4, 1.1


def _take_turns(pipe: Any, loader: Any, patched: bool) -> None:
    """Load once each time that the other end asks, and answer with the processor time of all threads."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    logging.getLogger("compatfix").setLevel(logging.ERROR)
    compatfix.apply() if patched else compatfix.revert()
    while pipe.recv():
        gc.collect()
        start = time.process_time()
        loader.from_pretrained(_NAME, local_files_only=True)
        pipe.send(time.process_time() - start)


def _pair(loader: Any, turns: int) -> Iterator[dict[bool, float]]:
    """An unpatched and a patched process take turns on one core. Their first loads do not count."""
    context = multiprocessing.get_context("fork")
    pipes = {patched: context.Pipe() for patched in (False, True)}
    for patched, (_, theirs) in pipes.items():
        context.Process(target=_take_turns, args=(theirs, loader, patched), daemon=True).start()
    for turn in range(turns + 1):
        seconds = {}
        for patched in (False, True) if turn % 2 else (True, False):
            pipes[patched][0].send(True)
            seconds[patched] = pipes[patched][0].recv()
        if turn:
            yield seconds
    for ours, _ in pipes.values():
        ours.send(False)


def figures() -> Iterator[Figure]:
    """The ratio over several pairs of processes, from files that are already in memory."""
    transformers.utils.logging.disable_progress_bar()
    parts = (("model", transformers.AutoModelForCausalLM, 30), ("tokenizer", transformers.AutoTokenizer, 8))
    for part, loader, count in parts:
        loader.from_pretrained(_NAME)
        gc.freeze()
        ratio, _, result = ratio_of([list(_pair(loader, count)) for _ in range(_PAIRS)])
        yield Figure(f"`from_pretrained` of distilgpt2's {part}", result, f"at most {_TARGET}×", ratio <= _TARGET)
