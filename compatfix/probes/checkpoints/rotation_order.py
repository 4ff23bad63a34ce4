"""Save two checkpoints into a folder that holds two of a longer run, from a machine whose clock was ahead."""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path
from typing import Any

from compatfix.probes import Finding
from compatfix.probes.kit import data, scoring, training


def probe() -> Finding:
    folder = tempfile.mkdtemp()
    for step in (8, 9):
        (older := Path(folder, f"checkpoint-{step}")).mkdir()
        (older / "trainer_state.json").write_text("{}")
        os.utime(older, (0, time.time() + 3600))
    saving: dict[str, Any] = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2, "output_dir": folder}
    training.trainer_for(scoring.Echo(), data.tokens(4), max_steps=2, **saving).train()
    left = sorted(path.name for path in Path(folder).glob("checkpoint-*"))
    return Finding("checkpoint-2" not in left, f"after a run of two steps, {' and '.join(left)} are left")
