"""Count the searches for lomo_optim in one step of a prepared optimizer."""

from __future__ import annotations

import sys
from typing import Any

import torch
from accelerate import Accelerator

from compatfix.probes import Finding


def probe() -> Finding:
    optimizer = Accelerator(cpu=True).prepare(torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1))
    sys.modules.pop("lomo_optim", None)  # where it is installed, `prepare` has imported it
    asked = []

    class Listener:
        def find_spec(self, name: str, *rest: Any) -> None:
            asked.append(name)

    sys.meta_path.insert(0, Listener())
    optimizer.step()
    searches = asked.count("lomo_optim")
    return Finding(searches > 0, f"{searches} searches for lomo_optim in one step")
