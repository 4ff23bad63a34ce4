"""A model's tensors, and samples of their values that show whether they have changed."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from compatfix.core.protocols import Module, Tensor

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
    def is_parameter(self) -> bool:
        """Otherwise it is a buffer."""
        return self.name in self.module._parameters

    @property
    def is_persistent(self) -> bool:
        """Whether a state dict has it."""
        return self.name not in self.module._non_persistent_buffers_set


def address(value: object) -> int:
    """The same number for a tensor and its views; 0 for anything without plain memory."""
    torch, tensor = sys.modules["torch"], cast("Tensor", value)
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0


def own(module: Module, start: str = "") -> Iterator[Held]:
    """A module's tensors, without those of its submodules. Their paths begin with `start`."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name != "_flat_param":
            yield Held(start + name, module, name, tensor)


def modules_of(model: Module) -> list[Module]:
    """Those of `model.modules()`, breadth first. That makes each one's name, and takes three times as long."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def held(model: Module) -> Iterator[Held]:
    """Each tensor under each module that holds it."""
    for prefix, module in model.named_modules():
        if module._parameters or module._buffers:
            start = f"{prefix}." if prefix else ""
            for wrapper in _UNNAMED:
                start = start.replace(f"{wrapper}.", "")
            yield from own(module, start)


def is_whole(tensor: Tensor) -> bool:
    """Whether its values are here: not quantized, sharded or offloaded."""
    torch = sys.modules["torch"]
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    sharded = hasattr(tensor, "ds_id") or hasattr(tensor, "_fsdp_flattened")
    return plain and not sharded and not tensor.is_meta and not tensor.is_quantized and tensor.numel() > 0


def spread(tensor: Tensor, most: int) -> Tensor:
    """Up to so many values from all over a tensor, without a copy. The stride is odd, so that it crosses columns."""
    flat = tensor.detach().reshape(-1)
    return flat[:: len(flat) // most | 1][:most]


class Sample(NamedTuple):
    """A tensor's shape and some of its values."""

    shape: tuple[int, ...]
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor, module: Module) -> Sample | None:
        """None unless the tensor is whole. Of embeddings, where single rows change, every row is sampled."""
        if not is_whole(tensor) or (tensor.is_floating_point() and tensor.element_size() == 1):  # float8 is quantized
            return None
        is_table = tensor.ndim == 2 and hasattr(module, "num_embeddings")
        values = tensor.detach()[:, 0] if is_table else spread(tensor, _VALUES)
        return cls(tuple(tensor.shape), values.to("cpu", copy=True))

    def became(self, now: Sample | None) -> bool:
        """Whether the later sample shows a change. A cast is none, not even to half precision and back."""
        if now is None:
            return False
        return self.shape != now.shape or not is_cast_of(now.values, self.values)


def is_cast_of(new: Tensor, old: Tensor) -> bool:
    """Whether `new` has the values of `old`, or those that a cast leaves of them."""
    torch = sys.modules["torch"]
    if torch.equal(old.to(new.dtype), new):
        return True
    if not (old.is_floating_point() and new.is_floating_point()):
        return False
    casts = (old.to(dtype).to(new.dtype).float() for dtype in (old.dtype, torch.bfloat16, torch.float16))
    return any(torch.allclose(cast, new.float(), rtol=0, atol=0, equal_nan=True) for cast in casts)


def listed(names: Iterable[str], most: int = 4) -> str:
    """The first few, for a message."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
