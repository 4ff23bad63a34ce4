"""A bfloat16 checkpoint that is fine-tuned without a dtype: unpatched, in float32, and with compatfix.

The text is Python's own reference manual. Each run has a process of its own, for its peak memory, and they take their
steps in turns.
"""

from __future__ import annotations

import logging
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

from . import Figure

_RUNS = (("HuggingFaceTB/SmolLM2-135M-Instruct", 40, (2, 64)), ("distilbert/distilgpt2", 300, (1, 64)))
_WAYS = ("unpatched", "float32", "compatfix")
_HELD_OUT = 24  # batches


def _store(name: str, folder: str) -> None:
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").save_pretrained(folder)


def _train(pipe: Any, way: str, name: str, folder: str, steps: int, shape: tuple[int, int]) -> None:
    import torch
    import transformers

    import compatfix

    logging.getLogger("compatfix").setLevel(logging.ERROR)
    transformers.utils.logging.disable_progress_bar()
    if way == "compatfix":
        compatfix.apply()
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(" ".join(topics.values()).split())).input_ids
    rows = torch.tensor(ids).unfold(0, shape[1], shape[1])
    torch.manual_seed(0)
    batches = rows[torch.randperm(len(rows))].split(shape[0])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32" if way == "float32" else None)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0.0, fused=True)  # as Trainer makes it

    def held_out_loss() -> float:
        with torch.no_grad():
            return statistics.fmean(model.eval()(batch, labels=batch).loss.item() for batch in batches[:_HELD_OUT])

    before = held_out_loss()
    for step in range(steps):
        batch = batches[_HELD_OUT + step % (len(batches) - _HELD_OUT - 1)]
        pipe.recv()
        start = time.process_time()
        model.train()(batch, labels=batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        middle = time.process_time()
        optimizer.step()
        optimizer.zero_grad()
        pipe.send((time.process_time() - start, time.process_time() - middle))
    after, peak = held_out_loss(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    model.bfloat16()
    pipe.send((before, after, held_out_loss(), peak))


def figures() -> Iterator[Figure]:
    """For each model, the three runs and the three targets."""
    context = multiprocessing.get_context("spawn")
    for name, steps, shape in _RUNS:
        with tempfile.TemporaryDirectory() as folder:
            (storing := context.Process(target=_store, args=(name, folder))).start()
            storing.join()
            pipes, seconds = {way: context.Pipe() for way in _WAYS}, {way: [] for way in _WAYS}
            for way, (_, theirs) in pipes.items():
                context.Process(target=_train, args=(theirs, way, name, folder, steps, shape), daemon=True).start()
            for way in _WAYS * steps:
                pipes[way][0].send(True)
                seconds[way].append(pipes[way][0].recv())
            results = {way: pipes[way][0].recv() for way in _WAYS}
        short = f"{name.partition('/')[2]}, {steps} steps"
        for way, (before, after, served, peak) in results.items():
            step, update = map(statistics.median, zip(*seconds[way]))
            losses = f"{before:.3f} to {after:.3f}, served {served:.3f}"
            yield Figure(f"{short}, {way}", f"{losses}; {step:.2f} s, of it {update:.2f}; {peak:.2f} GB", "none", True)
        gains = {way: before - after for way, (before, after, _, _) in results.items()}
        share, memory = gains["compatfix"] / gains["float32"], results["compatfix"][3] / results["unpatched"][3]
        slower = statistics.median(
            ours[0] / theirs[0] for ours, theirs in zip(seconds["compatfix"], seconds["unpatched"])
        )
        yield Figure(f"{short}: share of float32's gain", f"{share:.1%}", "at least 95%", share >= 0.95)
        yield Figure(f"{short}: a step", f"{slower:.3f}×", "at most 1.15×", slower <= 1.15)
        yield Figure(f"{short}: peak memory", f"{memory:.3f}×", "at most 1.05×", memory <= 1.05)
