"""Notes how a constructor makes its tensors, so that a few of them can be made again without running it twice.

The notes are about blocks of memory, not tensors: a view or a Parameter is only a shape on a block. They keep no block
alive that they could make again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from compatfix.runtime.protocols import Tensor

_OPERATORS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__", "__iand__", "__ior__")
_REPLACING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "constant_")
_NUMBERS = {bool, int, float}


class View(NamedTuple):
    """A tensor, without its values."""

    block: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def on(self, blocks: dict[int, Any]) -> Tensor:
        """The tensor, given the memory."""
        memory = blocks[self.block]
        return torch.empty(0, dtype=self.dtype, device=memory.device).set_(memory, self.offset, self.shape, self.stride)


class _Input:
    """A view among a call's arguments. As a tuple it would be taken apart."""

    def __init__(self, view: View) -> None:
        self.view = view


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    made: dict[int, int]  # by its place among the results, each new block
    writes: set[int]


def has_block(value: Any) -> bool:
    """Whether this is a tensor with one plain block of memory, be it on the meta device."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def block_of(tensor: Tensor) -> int:
    """The same number for all tensors on one block."""
    return int(tensor.untyped_storage()._cdata)


def view_of(tensor: Tensor) -> View:
    """Where the tensor lies now."""
    return View(block_of(tensor), tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _leaves(value: Any) -> Iterator[Any]:
    """What a call's arguments or results hold, but for lists of numbers, which can be very long."""
    if isinstance(value, dict):
        yield from _leaves(list(value.values()))
    elif not isinstance(value, (list, tuple)):
        yield value
    elif not _NUMBERS.issuperset(map(type, value)):
        for one in value:
            yield from _leaves(one)


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy in which those leaves are changed."""
    if isinstance(value, dict):
        return {key: _mapped(change, one) for key, one in value.items()}
    if not isinstance(value, (list, tuple)):
        return change(value)
    if _NUMBERS.issuperset(map(type, value)):
        return copy(value)
    return (list if isinstance(value, list) else tuple)(_mapped(change, one) for one in value)


def _read(name: str, arguments: Any) -> set[int]:
    """The blocks whose values a call uses, and not only their shape or type."""
    if name.endswith("_like") or name.startswith("new"):
        return set()
    used = arguments[0][:1] if name == "to" or name.endswith("_as") else arguments
    return {block_of(one) for one in _leaves(used) if has_block(one)}


def _target(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the call writes to, if anything."""
    name = getattr(function, "__name__", "")
    in_place = name in _OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")
    return kwargs.get("out", (args[0] if args else kwargs.get("tensor")) if in_place else None)


class Writes(TorchFunctionMode):
    """A context that notes which blocks are written."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_block(target := _target(function, args, kwargs or {})):
            self.blocks.add(block_of(target))
        return function(*args, **(kwargs or {}))


class Recording(TorchFunctionMode):
    """A context in which torch works as always, and each call that makes or writes a block is noted."""

    def __init__(self) -> None:
        super().__init__()
        self.unwritten: set[int] = set()  # the blocks whose initializer was skipped, and those made from them
        self._calls: list[_Call] = []
        self._known: dict[int, StorageWeakRef] = {}  # the reference keeps the number from being used again
        self._given: dict[int, Any] = {}  # blocks that came from elsewhere, as from numpy

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        if has_block(target := _target(function, args, kwargs)):
            if block_of(target) in self._known:
                self._note(function, (args, kwargs), {}, {block_of(target)})
            if name in _REPLACING and target.numel() * target.element_size() == target.untyped_storage().nbytes():
                self.unwritten.discard(block_of(target))
            if not self.unwritten.isdisjoint(_read(name, (args[1:], kwargs)) - {block_of(target)}):
                self.unwritten.add(block_of(target))
        elif name == "__deepcopy__":
            self._note_results(torch.clone, (args[:1], {}), result)
        else:
            self._note_results(function, (args, kwargs), result)
        return result

    def skipped(self, initializer: Callable[..., Any], /, tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        """Note a call that the constructor asked for, and that was not carried out."""
        if has_block(tensor):
            self._note(initializer, ((tensor, *args), kwargs), {}, {block_of(tensor)})
            self.unwritten.add(block_of(tensor))

    def view(self, tensor: Tensor) -> View:
        """What `value` takes to give this tensor's value."""
        view = view_of(tensor)
        if view.block not in self._known and not tensor.is_meta:
            self._given[view.block] = tensor.untyped_storage()
        return view

    def _note_results(self, function: Any, arguments: Any, result: Any) -> None:
        blocks = {place: one for place, one in enumerate(_leaves(result)) if has_block(one)}
        old = {block_of(one) for one in _leaves(arguments) if has_block(one)} if blocks else set()
        made = {place: block_of(one) for place, one in blocks.items() if block_of(one) not in old}
        if made:
            self._note(function, arguments, made, set(made.values()))
            if not self.unwritten.isdisjoint(_read(getattr(function, "__name__", ""), arguments)):
                self.unwritten.update(made.values())
            self._known.update(
                {block: StorageWeakRef(blocks[place].untyped_storage()) for place, block in made.items()}
            )

    def _note(self, function: Any, arguments: Any, made: dict[int, int], writes: set[int]) -> None:
        noted = _mapped(lambda one: _Input(self.view(one)) if has_block(one) else one, arguments)
        self._calls.append(_Call(function, noted, made, writes))

    def value(self, view: View) -> Tensor:
        """Make the calls that this tensor depends on, and no others, with real memory.

        Under one seed a call draws the same each time, so tensors that were made from one another still agree.
        """
        needed, calls, seed = {view.block}, [], torch.initial_seed()
        for number, call in reversed(list(enumerate(self._calls))):
            if not needed.isdisjoint(call.writes):
                calls.append((number, call))
                needed.update(one.view.block for one in _leaves(call.arguments) if isinstance(one, _Input))
        blocks = {block: self._given[block].clone() for block in needed if block in self._given}

        def real(one: Any) -> Any:
            if isinstance(one, _Input):
                return one.view.on(blocks)
            return torch.device("cpu") if isinstance(one, (str, torch.device)) and str(one) == "meta" else one

        for number, call in reversed(calls):
            args, kwargs = _mapped(real, call.arguments)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed + number)
                results = list(_leaves(call.function(*args, **kwargs)))
            blocks.update({block: results[place].untyped_storage() for place, block in call.made.items()})
        return view.on(blocks)
