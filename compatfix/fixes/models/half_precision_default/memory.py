"""Whether training in float32 fits the devices."""

from __future__ import annotations

import os
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from compatfix.runtime.protocols import Accelerator, Tensor

_SHARE = 0.5  # of the free memory; the rest is for activations


def need(accelerator: Accelerator, tensors: set[Tensor], trained: set[Tensor]) -> Counter[Any]:
    """By device, the bytes that are yet to be allocated for the weights, their gradients and Adam's state."""
    shards = accelerator.num_processes if accelerator.distributed_type.value == "FSDP" else 1
    found: Counter[Any] = Counter()
    for one in tensors:
        is_there = one.device.type == accelerator.device.type and accelerator.device.type != "cpu"
        size = (2 if one.device.type == accelerator.device.type else 4) + 12 * (one in trained)
        found[one.device if is_there else accelerator.device] += one.numel() * size // shards
    return found


def increase(tensors: set[Tensor], trained: set[Tensor]) -> int:
    """The bytes that float32 takes beyond half precision, over all devices, with the gradients and Adam's state."""
    return sum(one.numel() * (8 if one in trained else 2) for one in tensors)


def _free(device: Any) -> int:
    import psutil  # which accelerate requires

    backend: Any = getattr(sys.modules["torch"], device.type, None)
    if hasattr(backend, "mem_get_info"):
        return int(backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device))
    free = psutil.virtual_memory().available if device.type in ("cpu", "mps") else 0
    with suppress(OSError, ValueError):  # a container's limit, which reads "max" if there is none
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return int(free) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def has_room(needed: Counter[Any]) -> bool:
    """With room to spare. False on a device whose memory is not known."""
    return all(size <= _SHARE * _free(device) for device, size in needed.items())
