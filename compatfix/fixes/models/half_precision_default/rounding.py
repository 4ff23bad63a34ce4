"""Stochastic rounding from float32 to bfloat16: up with the probability of the bits that are dropped.

The noise is a fixed table, read at an offset that follows from a key. Fresh noise would cost more than the update.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from compatfix.core.protocols import Tensor

Key = tuple[int, ...]
_LOW_BITS = 1 << 16
_LARGEST_NAN = 0x7FFF0000  # from above this, the noise would carry into the sign


def chunk_size(device: Any) -> int:
    """The values that are held in float32 at once: what stays in a CPU's cache, or keeps a GPU busy."""
    return 1 << 18 if device.type == "cpu" else 1 << 23


@cache
def _noise(device: Any) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    size = (2 * chunk_size(device),)
    return torch.randint(_LOW_BITS, size, generator=generator, dtype=torch.int32, device="cpu").to(device)


def _offset(key: Key, size: int) -> int:
    """Python's hash of a tuple is too regular: it moves by a constant from one step to the next."""
    mixed = 0
    for number in key:
        mixed = (mixed + number + 1) * 0x9E3779B97F4A7C15 % 2**64
        mixed ^= mixed >> 29
    return (mixed * 0xBF58476D1CE4E5B9 % 2**64 >> 24) % size


def round_(whole: Tensor, parts: Sequence[Tensor], keys: Sequence[Key]) -> None:
    """Leave only values that bfloat16 has. `parts` are flat views that make up `whole`, none longer than a chunk."""
    noise, size, bits = _noise(whole.device), chunk_size(whole.device), whole.view(torch.int32)
    if whole.device.type != "cpu":  # a GPU's NaN has all bits set
        bits.clamp_(max=_LARGEST_NAN)
    starts = (_offset(key, size) for key in keys)
    noises = [noise[start : start + len(part)] for start, part in zip(starts, parts)]
    torch._foreach_add_([part.view(torch.int32) for part in parts], noises)
    bits.bitwise_and_(-_LOW_BITS)


def local(tensor: Tensor) -> Tensor:
    """This rank's values, outside autograd."""
    return (tensor._local_tensor if hasattr(tensor, "_local_tensor") else tensor).detach()


def rounded(tensor: Tensor, key: Key) -> Tensor:
    """A float32 tensor of any size, which is left as it is, in bfloat16."""
    result = torch.empty_like(tensor, dtype=torch.bfloat16, memory_format=torch.contiguous_format)
    size = chunk_size(tensor.device)
    for number, (source, target) in enumerate(zip(*(local(both).reshape(-1).split(size) for both in (tensor, result)))):
        chunk = source.clone()
        round_(chunk, [chunk], [(*key, number)])
        target.copy_(chunk)
    return result
