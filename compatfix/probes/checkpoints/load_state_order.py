"""Save a plain loop's state within its second epoch, and read on from there in a new one."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import accelerate
import torch

from compatfix.probes import Finding


def _prepared() -> tuple[Any, Any]:
    torch.manual_seed(0)
    accelerator = accelerate.Accelerator(cpu=True)
    return accelerator, accelerator.prepare(torch.utils.data.DataLoader(torch.arange(12), batch_size=2, shuffle=True))


def probe() -> Finding:
    # Older releases cannot read their own random states with a newer torch. This process reads only what it wrote.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    (accelerator, loader), folder, whole = _prepared(), tempfile.mkdtemp(), []
    for batch in (batch for _ in range(3) for batch in loader):
        whole += batch.tolist()
        if len(whole) == 16:
            accelerator.save_state(folder)
    accelerator, loader = _prepared()
    accelerator.load_state(folder)
    seen = [
        row for one in (accelerator.skip_first_batches(loader, 2), loader) for batch in one for row in batch.tolist()
    ]
    return Finding(
        seen != whole[16:], f"the resumed loop reads examples {seen[:4]}, the uninterrupted one {whole[16:20]}"
    )
