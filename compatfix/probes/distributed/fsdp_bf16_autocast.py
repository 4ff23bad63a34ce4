"""Which dtype a matrix product has under FSDP with bf16."""

from __future__ import annotations

import os
from typing import Any

import torch
from accelerate import Accelerator, PartialState

from compatfix.probes import Finding, any_of
from compatfix.probes.kit import ranks


def _faults() -> dict[str, str | None]:
    torch.set_autocast_cpu_dtype(torch.float16)  # CUDA's default
    os.environ["ACCELERATE_USE_CPU"] = "true"
    PartialState(cpu=True)
    ranks.as_if_on_gpus()
    accelerator, seen = Accelerator(mixed_precision="bf16"), {}

    class Model(torch.nn.Linear):
        def forward(self, rows: Any) -> Any:
            seen["the forward pass"] = (torch.ones(2, 2) @ torch.ones(2, 2)).dtype
            return super().forward(rows)

    if accelerator.distributed_type != "FSDP":
        raise RuntimeError("accelerate did not enter FSDP")
    model = Model(2, 2)
    accelerator.prepare_model(model, evaluation_mode=True)(torch.ones(1, 2))
    with accelerator.autocast():
        seen["accelerator.autocast()"] = torch.get_autocast_cpu_dtype()
    return {place: None if dtype == torch.bfloat16 else str(dtype) for place, dtype in seen.items()}


def probe() -> Finding:
    return any_of(ranks.on_two_ranks(_faults), "the forward pass and accelerator.autocast() use bfloat16")
