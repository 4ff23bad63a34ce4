"""A step of an optimizer that treats each value by itself: its own code, on float32 copies of a chunk at a time.

No parameter changes its dtype, even for a moment, since DDP would lose its hook on the gradient.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from compatfix.core.protocols import Tensor
from compatfix.fixes.models.half_precision_default import rounding
from compatfix.fixes.models.half_precision_default.rounding import Key

_WEIGHT, _GRADIENT = ".weight", ".gradient"  # beside the names in the optimizer's state
_FUSES_ON_CPU = torch.__version__ >= (2, 4)


class _Weight:
    """One parameter during a step. `flat` has it, its gradient and its moments, as one dimension each."""

    def __init__(self, parameter: Tensor, state: dict[str, Any], key: Key) -> None:
        self.parameter, self.state, self.key = parameter, state, key
        gradient = parameter.grad
        if hasattr(gradient, "redistribute"):  # under tensor parallelism it can be a part of a sum
            gradient = gradient.redistribute(placements=parameter.placements)
        moments = {name: value for name, value in state.items() if name != "step" and _is_like(value, parameter)}
        self.counters = {name: value for name, value in state.items() if name not in moments}
        self.whole = {_WEIGHT: parameter, **moments}
        self.flat = {
            name: rounding.local(held).reshape(-1) for name, held in {**self.whole, _GRADIENT: gradient}.items()
        }

    def new_moment(self, name: str) -> None:
        """In the form that the optimizer would have given it."""
        if name not in self.flat:
            self.whole[name] = self.state[name] = torch.zeros_like(self.parameter)
            self.flat[name] = rounding.local(self.state[name]).reshape(-1)

    def finish(self) -> None:
        """Of a tensor that is not contiguous, `flat` was a copy."""
        for name, whole in self.whole.items():
            if not (values := rounding.local(whole)).is_contiguous():
                values.copy_(self.flat[name].view(values.shape))


class _Piece(NamedTuple):
    weight: _Weight
    values: slice
    names: tuple[str, ...]  # those of `flat` that had a value before this step


def _is_like(value: Any, parameter: Tensor) -> bool:
    return bool(torch.is_tensor(value) and value.shape == parameter.shape and value.dtype == parameter.dtype)


def _chunks(weights: list[_Weight]) -> Iterator[list[_Piece]]:
    """Small tensors share a chunk. A shard without values is a piece too, so that its steps are counted."""
    chunks: dict[object, tuple[list[_Piece], int]] = {}
    for weight in weights:
        names, length = tuple(weight.flat), len(weight.flat[_WEIGHT])
        kind, size = (weight.parameter.device, names), rounding.chunk_size(weight.parameter.device)
        for start in range(0, length or 1, size):
            (pieces, filled), stop = chunks.get(kind, ([], 0)), min(start + size, length)
            if filled + stop - start > size:
                yield pieces
                pieces, filled = [], 0
            pieces.append(_Piece(weight, slice(start, stop), names))
            chunks[kind] = pieces, filled + stop - start
    yield from (pieces for pieces, _ in chunks.values())


class _Scratch:
    """One float32 buffer a device for a whole step. With one a chunk, step counters would fragment the heap."""

    def __init__(self) -> None:
        self._buffers: dict[Any, Tensor] = {}

    def take(self, device: Any, size: int) -> Tensor:
        """Its values are left from the last use."""
        if device not in self._buffers or len(self._buffers[device]) < size:
            self._buffers[device] = torch.empty(size, dtype=torch.float32, device=device)
        return self._buffers[device][:size]


def _step_chunk(step: Callable[[list[Tensor], Any], None], pieces: list[_Piece], scratch: _Scratch) -> None:
    sizes, names = [piece.values.stop - piece.values.start for piece in pieces], pieces[0].names
    written = [name for name in names if name != _GRADIENT]
    originals = [piece.weight.flat[name][piece.values] for name in (*written, _GRADIENT) for piece in pieces]
    wide = scratch.take(originals[0].device, sum(sizes) * len(names))
    parts, count = wide.split(sizes * len(names)), len(pieces)
    torch._foreach_copy_(parts, originals)
    copies = {name: list(parts[at * count : (at + 1) * count]) for at, name in enumerate((*written, _GRADIENT))}
    states: dict[Tensor, dict[str, Any]] = defaultdict(dict)
    for at, (piece, copy) in enumerate(zip(pieces, copies[_WEIGHT])):
        copy.grad = copies[_GRADIENT][at]
        states[copy] = {
            name: held.clone() if torch.is_tensor(held) else held for name, held in piece.weight.counters.items()
        }
        states[copy].update({name: copies[name][at] for name in written if name != _WEIGHT})
    step(copies[_WEIGHT], states)
    keys = [_key(piece, name) for name in written for piece in pieces]
    rounding.round_(wide[: sum(sizes) * len(written)], parts[:-count], keys)
    torch._foreach_copy_(originals[:-count], parts[:-count])
    for piece, copy in zip(pieces, copies[_WEIGHT]):
        for name, value in states[copy].items():
            if name not in names and torch.is_tensor(value) and value.ndim:
                piece.weight.new_moment(name)
                piece.weight.flat[name][piece.values] = rounding.rounded(value, _key(piece, name))
            elif name not in names:
                piece.weight.state[name] = value


def _key(piece: _Piece, name: str) -> Key:
    return (*piece.weight.key, piece.values.start, int.from_bytes(name.encode(), "big"))


def step(stock: Callable[[Any], Any], optimizer: Any, keys: dict[Tensor, Key]) -> None:
    """`keys` has the parameters that are rounded stochastically. The others take their step as they always do."""

    def step_with(groups: list[dict[str, Any]], states: Any) -> None:
        twin = object.__new__(type(optimizer))
        vars(twin).update(vars(optimizer), param_groups=groups, state=states)
        stock(twin)

    def step_copies(options: dict[str, Any], copies: list[Tensor], states: Any) -> None:
        step_with([{**options, "params": copies}], states)

    groups, scratch = optimizer.param_groups, _Scratch()
    rest = [{**group, "params": [weight for weight in group["params"] if weight not in keys]} for group in groups]
    step_with([group for group in rest if group["params"]], optimizer.state)
    with torch.no_grad():
        for group in groups:
            chosen = [weight for weight in group["params"] if weight in keys]
            weights = [_Weight(weight, optimizer.state.get(weight, {}), keys[weight]) for weight in chosen]
            can_fuse = "betas" in group and "fused" in group and not torch.is_tensor(group["lr"])
            on_cpu = all(weight.device.type == "cpu" for weight in chosen)
            options = {**group, "fused": True, "foreach": None} if can_fuse and on_cpu and _FUSES_ON_CPU else group
            for pieces in _chunks(weights):
                _step_chunk(partial(step_copies, options), pieces, scratch)
            for weight in weights:
                weight.finish()
                if weight.state:  # plain SGD has none
                    optimizer.state[weight.parameter] = weight.state
