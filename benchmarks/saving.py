"""What the fixes add to Trainer's save, the comparison with the trained model included."""

from __future__ import annotations

import gc
import logging
import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import compatfix

from . import Figure, ratio_of

_NAME, _PAIRS, _TURNS, _TARGET = "distilbert/distilgpt2", 4, 6, 1.1


def _take_turns(pipe: Any, patched: bool) -> None:
    """Train one step. Then save each time that the other end asks, and answer with the processor time."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    logging.getLogger("compatfix").setLevel(logging.ERROR)
    compatfix.apply() if patched else compatfix.revert()
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(_NAME, local_files_only=True), torch.arange(8)
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_steps": 1, "optim": "sgd", "save_strategy": "no", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, use_cpu=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids}])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        while pipe.recv():
            gc.collect()
            start = time.process_time()
            trainer.save_model(f"{folder}/model")
            seconds = time.process_time() - start
            shutil.rmtree(f"{folder}/model")
            pipe.send(seconds)


def _pair() -> Iterator[dict[bool, float]]:
    """An unpatched and a patched process take turns on one core. Their first saves do not count."""
    context = multiprocessing.get_context("fork")
    pipes = {patched: context.Pipe() for patched in (False, True)}
    workers = [context.Process(target=_take_turns, args=(ends[1], patched)) for patched, ends in pipes.items()]
    for worker in workers:
        worker.daemon = True
        worker.start()
    for _, theirs in pipes.values():
        theirs.close()
    for turn in range(_TURNS + 1):
        seconds = {}
        for patched in (False, True) if turn % 2 else (True, False):
            pipes[patched][0].send(True)
            seconds[patched] = pipes[patched][0].recv()
        if turn:
            yield seconds
    for worker, (ours, _) in zip(workers, pipes.values()):
        ours.send(False)
        worker.join()


def figures() -> Iterator[Figure]:
    """The ratio over several pairs of processes."""
    transformers.utils.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_pretrained(_NAME)
    gc.freeze()
    ratio, _, result = ratio_of([list(_pair()) for _ in range(_PAIRS)])
    yield Figure("`Trainer.save_model` of distilgpt2", result, f"at most {_TARGET}×", ratio <= _TARGET)
