"""Which buffers nothing has written to, and what a model's `__init__` puts in them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import initialization

from compatfix.runtime.protocols import Module, Tensor

_MARK = 0xA5  # in every byte, which no dtype makes a likely value of


def _buffers(model: Module) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        for name in sorted(module._non_persistent_buffers_set):
            buffer = module._buffers.get(name)
            if type(buffer) is torch.Tensor and buffer.numel() and not buffer.is_meta and not buffer.is_sparse:
                yield f"{prefix}.{name}".lstrip("."), buffer


def _bytes(buffer: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=buffer.device).set_(buffer.untyped_storage())


def mark(model: Module) -> None:
    """Give the uninitialized memory of the non-persistent buffers a known content."""
    for _, buffer in _buffers(model):
        _bytes(buffer).fill_(_MARK)


def unfilled(model: Module) -> dict[str, Tensor]:
    """The buffers that still have that content."""
    return {name: buffer for name, buffer in _buffers(model) if bool((_bytes(buffer) == _MARK).all())}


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
        return dict(_buffers(make()))
