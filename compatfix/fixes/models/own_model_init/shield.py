"""Makes a model's loaded tensors read-only for a while, without a copy of them."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compatfix.runtime.protocols import Module

_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")


def _memory(value: object) -> int:
    """The same for a tensor and its views; 0 for what has no plain memory."""
    tensor: Any = value
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if plain else 0


class Shield(TorchFunctionMode):
    """A context in which an in-place operation on a loaded tensor does nothing."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self._loaded = [
            (holder, name, tensor, tensor.data)
            for module in model.modules()
            for holder in (module._parameters, module._buffers)
            for name, tensor in holder.items()
            if getattr(tensor, "_is_hf_initialized", False) and _memory(tensor)
        ]
        self._memories = {_memory(data) for *_, data in self._loaded}
        self.refused = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__setitem__" or (name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES):
            target = args[0] if args else kwargs.get("tensor")  # torch.nn.init passes it by name
            if _memory(target) in self._memories:
                self.refused = True
                return target
        return function(*args, **kwargs)

    def restore(self) -> bool:
        """Put back the loaded tensors that were replaced by assignment, and tell whether there were any."""
        replaced = False
        for holder, name, tensor, data in self._loaded:
            now = holder.get(name)
            if now is None or now.shape != data.shape or (now is tensor and _memory(now) == _memory(data)):
                continue
            if not now.is_meta and not torch.equal(now, data.to(now)):  # a cast or a move is not an overwrite
                holder[name], tensor.data, replaced = tensor, data, True
        return replaced
