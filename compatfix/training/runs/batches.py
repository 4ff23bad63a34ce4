"""What is in a batch, whatever its type. Tensors are known by their methods, so this needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from compatfix.core.protocols import Tensor

IGNORED = -100  # the label that no loss scores


def is_tensor(value: object) -> bool:
    """Whether it is one of torch's tensors."""
    return hasattr(type(value), "requires_grad")


def field(batch: object, name: str) -> Tensor | None:
    """The tensor of that name in a batch or a model's output, or None."""
    value = batch.get(name) if isinstance(batch, (dict, Mapping)) else None
    return value if is_tensor(value) else None


def rows_in(batch: Any) -> int | None:
    """How many examples a batch holds; None unless its parts agree on that."""
    if is_tensor(batch):
        return batch.shape[0] if batch.dim() else None
    if isinstance(batch, (dict, Mapping)):
        # Beside text, images and audio come in patches or chunks, whose number says nothing.
        names = [name for name in ("input_ids", "labels") if name in batch] if "input_ids" in batch else batch
        parts = [batch[name] for name in names]
    elif isinstance(batch, (list, tuple)) and len(batch) > 1 and any(map(is_tensor, batch)):
        parts = list(batch)
    else:
        return len(batch) if isinstance(batch, (list, tuple)) and batch and isinstance(batch[0], Mapping) else None
    lengths = {len(part) if isinstance(part, (list, tuple)) else rows_in(part) for part in parts} - {None, 0}
    return lengths.pop() if len(lengths) == 1 else None


def on_device_of(tensor: Any, number: Any) -> Any:
    """The number on the tensor's device, if both are tensors."""
    return number.to(tensor.device) if is_tensor(tensor) and is_tensor(number) else number
