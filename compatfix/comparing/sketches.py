"""A few numbers that stand for the model's tensors, and for their gradients and updates.

Tensors whose names differ only in numbers, as a layer's do, are one group. Of each tensor the same positions are taken
every time, and summed on the host in 64 bits with signs that come from a hash. So a sketch needs no random state and
depends on no number of threads, and the distance between two estimates that between their tensors.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from compatfix.core.protocols import Tensor
from compatfix.core.tensors import spread

_VALUES, _OF_GROUP = 1024, 2**14  # the most that are taken of a tensor, and of a group
_TENSORS, _GROUPS, _SIGNS = 128, 96, 4  # tensors a group, groups, and rows of signs
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
Samples = dict[str, Any]  # by group


def grouped(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, list[Tensor]]:
    """The largest groups. A name keeps only its parts that are identifiers, since a key can be any text."""
    groups: dict[str, list[Tensor]] = {}
    for name, tensor in tensors:
        parts = (part if part.isidentifier() else "*" for part in name.split(".") if part not in _WRAPPERS)
        groups.setdefault(re.sub(r"(?<=_)\d+\b", "*", ".".join(parts))[-100:], []).append(tensor)
    ranked = sorted(groups, key=lambda name: (not groups[name][0].requires_grad, -size(groups[name]), name))
    return {name: members for name, members in groups.items() if name in ranked[:_GROUPS]}


def size(tensors: list[Tensor]) -> int:
    """The number of values."""
    return sum(one.numel() for one in tensors)


def sample(tensors: list[Tensor], gradient: bool = False) -> Tensor:
    """Some values of a group, or of its gradient. What this rank cannot read is left out."""
    parts, chosen = [], tensors[:: max(len(tensors) - 1, 0) // _TENSORS + 1]
    most = min(_VALUES, _OF_GROUP // (len(chosen) or 1))
    for tensor in chosen:
        flat = _flat(tensor)
        taken = _flat(tensor.grad) if gradient and tensor.grad is not None else flat
        if flat is not None:
            absent = gradient and (taken is None or tensor.grad is None or taken.shape != flat.shape)
            part = spread(flat if absent else taken, most).to("cpu").double()
            parts.append(torch.zeros_like(part) if absent else part)
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64)


def _flat(tensor: Tensor) -> Tensor | None:
    tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta
    return tensor.reshape(-1) if plain and not tensor.is_complex() and not tensor.is_quantized else None


@cache
def _signs() -> Tensor:
    digest = hashlib.shake_128(b"compatfix").digest(_SIGNS * _OF_GROUP)
    return torch.frombuffer(bytearray(digest), dtype=torch.uint8).view(_SIGNS, -1).remainder(2).double() * 2 - 1


def of(values: Tensor, along: Tensor | None = None) -> str:
    """The length and the signed sums; then the part `along` other values, if they are given."""
    numbers = [values.square().sum().sqrt(), *(_signs()[:, : len(values)] * values).sum(1)]
    if along is not None:
        numbers.append((values * along).sum() / along.square().sum().sqrt().clamp(min=1e-300))
    return " ".join(f"{float(number):.7g}" for number in numbers)


def of_weights(groups: dict[str, list[Tensor]], with_values: bool = True) -> dict[str, Any]:
    """The `sizes` of the groups, each with that of its sample, and the sketches of the `weights`."""
    samples = [sample(group if with_values else []) for group in groups.values()]
    sizes = {name: f"{size(group)} {len(values)}" for (name, group), values in zip(groups.items(), samples)}
    return {"sizes": sizes, **({"weights": list(map(of, samples))} if with_values else {})}


def random_state() -> str:
    """A hash of torch's generators. Reading it draws nothing."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return hashlib.sha256(b"".join(state.numpy().tobytes() for state in states)).hexdigest()[:8]


def of_update(before: Tensor, after: Tensor, gradient: Tensor) -> str:
    """Adam makes a whole step of a gradient that is only rounding error, so values with such a one count less."""
    noise = 1e-4 * gradient.square().mean() + 1e-300
    weight = (gradient.square() / (gradient.square() + noise)).nan_to_num()
    return of((after - before) * weight, before * weight)
