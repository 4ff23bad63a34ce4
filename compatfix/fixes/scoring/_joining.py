"""Joins the results of many batches at once, to what upstream's `nested_concat` makes of them one after another."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Mapping
from functools import reduce
from math import prod
from typing import Any

import numpy
import torch
from transformers.trainer_pt_utils import nested_concat, nested_numpify

_BLOCK = 64  # batches


class Results:
    """One kind of result, batch after batch. Upstream joins tensors until they leave the device, and then arrays."""

    def __init__(self, padding: int) -> None:
        self._padding = padding
        self._latest, self._earlier = _Series(padding), _Series(padding)

    def add(self, batch: Any) -> None:
        """Keep a copy of one batch's tensors. One can be a view of a large tensor, or be overwritten by the next."""
        self._latest.add(_each(lambda one: one.clone() if isinstance(one, torch.Tensor) else one, batch))

    def leave_the_device(self) -> None:
        """Turn the tensors into arrays."""
        if (arrays := self._latest.whole()) is not None:
            self._earlier.add(arrays)
        self._latest = _Series(self._padding)

    def whole(self) -> Any:
        """All batches as one; None if there were none."""
        self.leave_the_device()
        return self._earlier.whole()


class _Series:
    """Batches of tensors, or of arrays.

    Thousands of small arrays would scatter the heap, which does not shrink. So they are gathered into blocks with
    memory of their own, each of which goes back to the system as soon as it is copied into the whole.
    """

    def __init__(self, padding: int) -> None:
        self._padding = padding
        self._dtypes: list[Any] = []
        self._batches: list[Any] = []
        self._blocks: list[Any] = []

    def add(self, batch: Any) -> None:
        if self._batches and _dtypes(batch) != self._dtypes:  # torch promotes unlike numpy, so upstream joins these
            dtypes = iter(self._dtypes)
            so_far = _each(lambda array: _as_it_came(array, next(dtypes)), self.whole())
            on_cpu = _each(lambda one: one.cpu() if isinstance(one, torch.Tensor) else one, batch)
            batch, self._blocks = nested_concat(so_far, on_cpu, padding_index=self._padding), []
        if len(self._batches) == _BLOCK:
            self._blocks.append(_joined(self._arrays(), self._padding, _mapped))
        self._dtypes = _dtypes(batch)
        self._batches.append(batch)

    def whole(self) -> Any:
        self._blocks += self._arrays()
        if self._blocks:
            self._blocks = [_joined(self._blocks, self._padding, numpy.empty)]
        return self._blocks[0] if self._blocks else None

    def _arrays(self) -> list[Any]:
        batches, self._batches = self._batches, []
        return [_each(lambda one: one if isinstance(one, numpy.ndarray) else nested_numpify(one), b) for b in batches]


def _mapped(shape: tuple[int, ...], dtype: Any) -> Any:
    return numpy.ndarray(shape, dtype, mmap.mmap(-1, max(prod(shape) * dtype.itemsize, 1)))


def _each(change: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, (list, tuple)):
        return type(batch)(_each(change, one) for one in batch)
    if isinstance(batch, Mapping):
        return type(batch)({key: _each(change, value) for key, value in batch.items()})  # type: ignore[call-arg]
    return change(batch)


def _dtypes(batch: Any) -> list[Any]:
    if isinstance(batch, (list, tuple, Mapping)):
        return [dtype for one in (batch.values() if isinstance(batch, Mapping) else batch) for dtype in _dtypes(one)]
    return [getattr(batch, "dtype", None)]


def _as_it_came(array: Any, dtype: Any) -> Any:
    return torch.from_numpy(array).to(dtype) if isinstance(dtype, torch.dtype) else array


def _form(batch: Any) -> Any:
    """What must agree among batches."""
    if isinstance(batch, numpy.ndarray):
        return batch.dtype, max(batch.ndim, 1), batch.shape[2:]
    return type(batch), list(batch) if isinstance(batch, Mapping) else len(batch)


def _joined(batches: list[Any], padding: int, allocate: Callable[..., Any]) -> Any:
    """Takes the arrays out of the list as it goes. Batches of several forms are left to upstream."""
    kind: Any = type(batches[0])
    form = _form(batches[0])
    if len(batches) == 1 or any(_form(batch) != form for batch in batches):
        return reduce(lambda so_far, one: nested_concat(so_far, one, padding_index=padding), batches)
    if issubclass(kind, numpy.ndarray):
        return _stacked(batches, padding, allocate)
    keys = list(batches[0]) if issubclass(kind, Mapping) else range(len(batches[0]))
    columns = {key: [batch[key] for batch in batches] for key in keys}
    batches.clear()
    parts = {key: _joined(column, padding, allocate) for key, column in columns.items()}
    return kind(parts if issubclass(kind, Mapping) else parts.values())


def _stacked(arrays: list[Any], padding: int, allocate: Callable[..., Any]) -> Any:
    """Along the first axis, with the second padded to the longest."""
    arrays[:] = map(numpy.atleast_1d, arrays)
    end, widest = sum(map(len, arrays)), max(one.shape[1:] for one in arrays)
    whole = allocate((end, *widest), arrays[0].dtype)
    while arrays:
        array = arrays.pop()
        rows, end = whole[end - len(array) : end], end - len(array)
        if array.shape[1:] != widest:
            rows[:, array.shape[1] :] = numpy.array(padding).astype(whole.dtype)
            rows = rows[:, : array.shape[1]]
        rows[...] = array
    return whole
