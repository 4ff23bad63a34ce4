"""Sees or refuses in-place writes to a model's tensors while `_init_weights` runs, without a copy of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compatfix.core.protocols import Module, Tensor
from compatfix.core.tensors import address

_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")


def _target(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that a call writes to, if there is one. torch.nn.init passes it by name."""
    name = getattr(function, "__name__", "")
    in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES)
    return (args[0] if args else kwargs.get("tensor")) if in_place else None


class Writes(TorchFunctionMode):
    """A context that adds the address of each tensor that is written in it to a set."""

    def __init__(self, addresses: set[int]) -> None:
        super().__init__()
        self._addresses = addresses

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._addresses.add(address(_target(function, args, kwargs or {})))
        return function(*args, **(kwargs or {}))


class Shield(TorchFunctionMode):
    """A context in which an in-place operation on a loaded tensor does nothing."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self._loaded = [
            (holder, name, tensor, tensor.data)
            for module in model.modules()
            for holder in (module._parameters, module._buffers)
            for name, tensor in holder.items()
            if getattr(tensor, "_is_hf_initialized", False) and address(tensor)
        ]
        self._memories = {address(data) for *_, data in self._loaded}
        self.refused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if address(target := _target(function, args, kwargs or {})) in self._memories:
            self.refused = True
            return target
        return function(*args, **(kwargs or {}))

    def restore(self) -> bool:
        """Put back the loaded tensors that were replaced by assignment, and tell whether there were any."""
        replaced = False
        for holder, name, tensor, data in self._loaded:
            now = holder.get(name)
            if now is None or now.shape != data.shape or (now is tensor and address(now) == address(data)):
                continue
            if not now.is_meta and not torch.equal(now, data.to(now)):  # a cast or a move is not an overwrite
                holder[name], tensor.data, replaced = tensor, data, True
        return replaced
