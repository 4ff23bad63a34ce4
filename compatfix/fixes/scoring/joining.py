"""Joins the results of many batches at once, to what upstream's `nested_concat` makes of them one after another."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy
import torch


def copied(batch: Any) -> Any:
    """A result can be a small view of a large tensor, or a buffer that the next batch overwrites."""
    if isinstance(batch, (list, tuple)):
        return type(batch)(map(copied, batch))
    if isinstance(batch, Mapping):
        return type(batch)({key: copied(value) for key, value in batch.items()})  # type: ignore[call-arg]
    return batch.clone() if isinstance(batch, torch.Tensor) else batch


def _form(batch: Any) -> Any:
    """What must agree among batches."""
    if isinstance(batch, numpy.ndarray):
        return batch.dtype, max(batch.ndim, 1), batch.shape[2:]
    return type(batch), list(batch) if isinstance(batch, Mapping) else len(batch)


def joined(batches: list[Any], padding: int, concatenate: Callable[..., Any]) -> Any:
    """Takes the arrays out of the list as it goes. Batches of several forms are left to upstream's `concatenate`."""
    first, form = batches[0], _form(batches[0])
    if len(batches) == 1 or any(_form(one) != form for one in batches):
        return reduce(lambda so_far, one: concatenate(so_far, one, padding_index=padding), batches)
    if isinstance(first, numpy.ndarray):
        return _stacked(batches, padding)
    keys = list(first) if isinstance(first, Mapping) else range(len(first))
    columns = {key: [one[key] for one in batches] for key in keys}
    batches.clear()
    parts = {key: joined(column, padding, concatenate) for key, column in columns.items()}
    return type(first)(parts if isinstance(first, Mapping) else parts.values())


def _stacked(arrays: list[Any], padding: int) -> Any:
    """Along the first axis, with the second padded to the longest."""
    arrays[:] = map(numpy.atleast_1d, arrays)
    end, widest = sum(map(len, arrays)), max(one.shape[1:] for one in arrays)
    whole = numpy.empty((end, *widest), arrays[0].dtype)
    while arrays:
        array = arrays.pop()
        rows, end = whole[end - len(array) : end], end - len(array)
        if array.shape[1:] != widest:
            rows[:, array.shape[1] :] = numpy.array(padding).astype(whole.dtype)
            rows = rows[:, : array.shape[1]]
        rows[...] = array
    return whole
