"""`predict` on token logits, whose results upstream copies again for each batch."""

from __future__ import annotations

import logging
import multiprocessing
import resource
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import compatfix
from compatfix.probes.kit import training

from . import Figure

_FEW, _MANY, _TOKENS, _LABELS = 2_000, 20_000, 128, 9
_FASTER, _GROWTH = 15, 12


def _predict(answer: Any, rows: int, patched: bool) -> None:
    logging.getLogger("compatfix").setLevel(logging.ERROR)
    compatfix.apply() if patched else compatfix.revert()
    torch.manual_seed(0)
    widths = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForTokenClassification(
        transformers.BertConfig(vocab_size=64, num_labels=_LABELS, **widths)
    )
    data = [{"input_ids": ids, "labels": ids % _LABELS} for ids in torch.randint(64, (rows, _TOKENS))]
    trainer = training.trainer_for(model, None)
    trainer.predict(data[:64])
    start = time.process_time()
    trainer.predict(data)
    answer.send((time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def measure(rows: int, patched: bool) -> tuple[float, float]:
    """The processor's seconds and the peak MiB, in a process of its own."""
    context = multiprocessing.get_context("fork")
    receiving, sending = context.Pipe(duplex=False)
    context.Process(target=_predict, args=(sending, rows, patched), daemon=True).start()
    sending.close()
    seconds, peak = receiving.recv()
    return seconds, peak


def figures() -> Iterator[Figure]:
    """The patched sizes take turns, and the least time of three counts. Stock takes minutes, so it runs once."""
    turns = [(measure(_FEW, True), measure(_MANY, True)) for _ in range(3)]
    (few, _), (many, peak) = map(min, zip(*turns))
    stock, stock_peak = measure(_MANY, False)
    name = f"`predict` on {_MANY:,} rows of {_TOKENS} × {_LABELS} logits"
    result = f"{stock / many:.1f}× faster ({many:.1f} s against {stock:.1f} s)"
    yield Figure(name, result, f"at least {_FASTER}×", stock / many >= _FASTER)
    yield Figure("its peak memory", f"{peak:.0f} MiB against {stock_peak:.0f} MiB", "no higher", peak <= stock_peak)
    yield Figure(f"its time against {_FEW:,} rows", f"{many / few:.1f}×", f"at most {_GROWTH}×", many / few <= _GROWTH)
