"""Which buffers and plain tensors nothing has written to, and what a model's `__init__` puts in them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import initialization

from compatfix.runtime.protocols import Module, Tensor

_MARK = 0xA5  # in every byte, which no dtype makes a likely value of


def _buffers(model: Module, missing: Container[str]) -> Iterator[tuple[str, Tensor]]:
    """Those that no checkpoint holds, and those that this one lacks."""
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            path = f"{prefix}.{name}".lstrip(".")
            plain = type(buffer) is torch.Tensor and buffer.numel() and not buffer.is_meta and not buffer.is_sparse
            if plain and (name in module._non_persistent_buffers_set or path in missing):
                yield path, buffer


def _attributes(model: Module) -> Iterator[tuple[str, Tensor]]:
    """Tensors that are neither parameters nor buffers."""
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if type(value) is torch.Tensor and not value.requires_grad:
                yield f"{prefix}.{name}".lstrip("."), value


def _bytes(buffer: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=buffer.device).set_(buffer.untyped_storage())


def mark(model: Module, missing: Container[str]) -> None:
    """Give the memory of the buffers that were not loaded a known content."""
    for _, buffer in _buffers(model, missing):
        _bytes(buffer).fill_(_MARK)


def unfilled(model: Module, missing: Container[str]) -> dict[str, Tensor]:
    """The buffers that still have that content, and the plain tensors that have no memory."""
    marked = {name: buffer for name, buffer in _buffers(model, missing) if bool((_bytes(buffer) == _MARK).all())}
    return marked | {name: tensor for name, tensor in _attributes(model) if tensor.is_meta}


def _without_memory(module: Module, name: str, weight: Tensor) -> Tensor:
    return weight if weight.is_meta else torch.nn.Parameter(weight.detach().to("meta"), weight.requires_grad)


def values(make: Callable[[], Module], dtype: torch.dtype) -> dict[str, Tensor]:
    """Build the model as transformers 4 does, with real buffers and no weights. The random state stays as it is."""
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(initialization.no_init_weights())
        stack.enter_context(register_module_parameter_registration_hook(_without_memory))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        model = make()
        tensors = (*model.named_buffers(remove_duplicate=False), *_attributes(model))
        return {name: tensor for name, tensor in tensors if not tensor.is_meta}
