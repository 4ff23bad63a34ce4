"""What `run --record` adds to a program that makes many small calls, in processor time and in memory."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from . import Figure

_PROGRAM = """
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
for turn in range(int(sys.argv[1])):
    tokenizer(f"This is sentence number {turn}, and it is about as long as most.")
for turn in range(int(sys.argv[2])):
    model.generate(**tokenizer(f"Sentence {turn} is", return_tensors="pt"), max_new_tokens=10, pad_token_id=0)
"""


def _cost(options: list[str], texts: int, prompts: int) -> tuple[float, int]:
    """Seconds and peak kilobytes."""
    command = [sys.executable, "-m", "compatfix", "run", *options, "-c", _PROGRAM, str(texts), str(prompts)]
    _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
    if status:
        raise RuntimeError("the program failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def figures() -> Iterator[Figure]:
    """Against `run` alone, in turns."""
    with tempfile.TemporaryDirectory() as folder:
        record, memory = ["--record", f"{folder}/a.json"], []
        for texts, prompts in ((1000, 10), (100_000, 10)):
            pairs = [(_cost(record, texts, prompts), _cost([], texts, prompts)) for _ in range(3)]
            ratios = [ours[0] / theirs[0] for ours, theirs in pairs]
            ratio, name = statistics.median(ratios), f"recording {texts:,} texts and {prompts} generations"
            yield Figure(name, f"{ratio:.2f}× ({min(ratios):.2f} to {max(ratios):.2f})", "at most 1.2×", ratio <= 1.2)
            memory.append(statistics.median(ours[1] for ours, _ in pairs))
    growth = memory[1] / memory[0]
    yield Figure("its peak memory, the second against the first", f"{growth:.3f}×", "at most 1.02×", growth <= 1.02)
