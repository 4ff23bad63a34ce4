"""The processor time of `migrate` on projects of which a tenth uses transformers."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from . import Figure

_PLAIN = "def plain_{0}(items):\n    total = sum(item * {0} for item in items)\n    return total / len(items)\n\n\n"
_USING = (
    "def load_{0}(name):\n    model = transformers.AutoModel.from_pretrained(name, use_auth_token=True)\n"
    "    return model, transformers.TrainingArguments(name, evaluation_strategy='steps')\n\n\n"
)
_LINES = 250  # of a file


def _seconds(lines: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for number in range(lines // _LINES):
            start, function = ("import os\n", _PLAIN) if number % 10 else ("import transformers\n", _USING)
            Path(folder, f"part_{number}.py").write_text(start + "".join(map(function.format, range(_LINES // 5))))
        command = [sys.executable, "-m", "compatfix", "migrate", folder, "--from", "4.44.2"]
        usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)[2]
        if "evaluation_strategy" in Path(folder, "part_0.py").read_text():
            raise RuntimeError("nothing was migrated")
    return usage.ru_utime + usage.ru_stime


def figures() -> Iterator[Figure]:
    """One size, and four times as much."""
    small, large = _seconds(100_000), _seconds(400_000)
    yield Figure("`migrate` on 100,000 lines", f"{small:.1f} s", "at most 10 s", small <= 10)
    yield Figure("on 400,000 lines, against that", f"{large / small:.1f}×", "at most 4.4×", large / small <= 4.4)
