"""Tells whether a model's tensors have changed, from a few values of each."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import NamedTuple

from compatfix.runtime.protocols import Module, Tensor

_VALUES = 256
# Wrappers that `state_dict` leaves out of its names.
_UNNAMED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Held(NamedTuple):
    """A parameter or a buffer. `path` is its name in a state dict."""

    path: str
    module: Module
    name: str
    tensor: Tensor

    @property
    def is_persistent(self) -> bool:
        """Whether a state dict has it."""
        return self.name not in self.module._non_persistent_buffers_set


def held(model: Module) -> Iterator[Held]:
    """Each tensor under each module that holds it."""
    for prefix, module in model.named_modules():
        if module._parameters or module._buffers:
            start = f"{prefix}." if prefix else ""
            for wrapper in _UNNAMED:
                start = start.replace(f"{wrapper}.", "")
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name != "_flat_param":
                    yield Held(start + name, module, name, tensor)


def is_whole(tensor: Tensor) -> bool:
    """Whether its values are here: not quantized, sharded or offloaded."""
    torch = sys.modules["torch"]
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    sharded = hasattr(tensor, "ds_id") or hasattr(tensor, "_fsdp_flattened")
    return plain and not sharded and not tensor.is_meta and not tensor.is_quantized and tensor.numel() > 0


class Sample(NamedTuple):
    """A tensor's shape and some of its values."""

    shape: tuple[int, ...]
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor, module: Module) -> Sample | None:
        """None unless the tensor is whole. Of embeddings, where single rows change, every row is sampled."""
        if not is_whole(tensor) or (tensor.is_floating_point() and tensor.element_size() == 1):  # float8 is quantized
            return None
        values = tensor.detach()
        if values.ndim == 2 and hasattr(module, "num_embeddings"):
            values = values[:, 0]
        elif values.numel() > _VALUES:
            values = values.reshape(-1)[:: values.numel() // _VALUES | 1]
        return cls(tuple(tensor.shape), values.to("cpu", copy=True))

    def became(self, now: Sample | None) -> bool:
        """Whether the later sample shows a change. A cast is none, not even to half precision and back."""
        if now is None:
            return False
        if self.shape != now.shape:
            return True
        torch, old, new = sys.modules["torch"], self.values, now.values
        if torch.equal(old.to(new.dtype), new):
            return False
        if not (old.is_floating_point() and new.is_floating_point()):
            return True
        casts = (old.to(dtype).to(new.dtype).float() for dtype in (old.dtype, torch.bfloat16, torch.float16))
        return not any(torch.allclose(one, new.float(), rtol=0, atol=0, equal_nan=True) for one in casts)


def listed(names: list[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
