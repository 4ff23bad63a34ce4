"""Gives the tensors that a checkpoint lacks the values that the model's `__init__` gave them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from compatfix.fixes.models.construction.recording import Recording, block_of, has_block
from compatfix.runtime.patching import Patcher
from compatfix.runtime.protocols import Module, Tensor


class Place(NamedTuple):
    """Where a module holds a tensor."""

    path: str
    module: Module
    holder: dict[str, Any]
    name: str

    @property
    def tensor(self) -> Tensor:
        """What it holds now."""
        return self.holder.get(self.name)

    @property
    def is_parameter(self) -> bool:
        """Otherwise it is a buffer or a plain attribute."""
        return self.holder is self.module._parameters

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint could have it."""
        return self.holder is not vars(self.module) and self.name not in self.module._non_persistent_buffers_set


def places(model: Module, aliases: bool = False) -> Iterator[Place]:
    """Its parameters, buffers and plain tensors. With `aliases`, a module that has several paths is under each."""
    for prefix, module in model.named_modules(remove_duplicate=not aliases):
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, value in holder.items():
                if has_block(value) and value.numel():
                    yield Place(f"{prefix}.{name}".lstrip("."), module, holder, name)


class Construction:
    """One call of a model's `__init__`, and what it left in each tensor."""

    def __init__(self, model: Module, build: Callable[[], None], initializers: dict[str, Callable[..., Any]]) -> None:
        self.model, self._recording, self._dtype = model, Recording(), torch.get_default_dtype()
        with ExitStack() as stack:
            stack.callback((patcher := Patcher()).undo)
            for name, initializer in initializers.items():
                if getattr(torch.nn.init, name) is not initializer:  # transformers 4 has turned it off
                    patcher.set(torch.nn.init, name, partial(self._skipped, initializer, getattr(torch.nn.init, name)))
            with self._recording:
                build()
        self._views = {place.path: self._recording.view(place.tensor) for place in places(model)}

    def _skipped(self, initializer: Any, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._recording.skipped(initializer, *args, **kwargs)
        return stock(*args, **kwargs)

    def lost(self, missing: Container[str]) -> Iterator[Place]:
        """The tensors that get no value from the checkpoint, and do not hold that of `__init__`."""
        saved = (place for place in places(self.model, aliases=True) if place.is_saved)
        loaded = {(id(place.module), place.name) for place in saved if place.path not in missing}
        for place in places(self.model):
            view, tensor = self._views.get(place.path), place.tensor
            if view is None or view.shape != tensor.shape or (id(place.module), place.name) in loaded:
                continue
            if place.holder is vars(place.module):
                if tensor.is_meta and not tensor.requires_grad:
                    yield place
            elif not tensor.is_meta and (block_of(tensor) != view.block or view.block in self._recording.unwritten):
                yield place

    def refill(self, place: Place) -> None:
        """Write the value. Call this inside `as_then`."""
        view = self._views[place.path]
        if place.tensor.is_meta:
            place.holder[place.name] = self._recording.value(view)
        else:
            place.tensor.copy_(self._recording.value(view))

    @contextmanager
    def as_then(self) -> Iterator[None]:
        """The default dtype of `__init__`, and random numbers that leave the later ones as they were."""
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            yield
