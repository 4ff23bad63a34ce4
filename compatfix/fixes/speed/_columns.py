"""Reads a whole column of a `datasets.Dataset` from Arrow, where that gives what reading each example would."""

from __future__ import annotations

import sys
from typing import Any

_PLAIN_FORMATS = (None, "numpy", "torch")  # they change the container of a list or an integer, and no more


def is_a(thing: object, name: str) -> bool:
    """Whether it is of exactly this class of `datasets`. A subclass may read its examples differently."""
    return type(thing) is getattr(sys.modules.get("datasets.arrow_dataset"), name, None)


def _stored(dataset: Any, name: str) -> Any:
    """The column in its stored order. None if an example could show something else, or nothing, under this name."""
    if not is_a(dataset, "Dataset") or not len(dataset) or name not in dataset.column_names:
        return None
    shown = dataset.format
    if shown["type"] not in _PLAIN_FORMATS or shown["format_kwargs"] or name not in shown["columns"]:
        return None
    column = dataset.data.column(name)
    return None if column.null_count else column


def _in_order(dataset: Any, values: Any) -> list[Any]:
    """`shuffle`, `select` and `filter` leave the table as it is, and keep a list of indices into it."""
    if dataset._indices is not None:
        values = values.take(dataset._indices.column(0))
    return list(values.to_numpy().tolist())


def lengths(dataset: Any, name: str) -> list[int] | None:
    """The length of each example's list in this column, or None if only the examples can tell."""
    if (column := _stored(dataset, name)) is None:
        return None
    from pyarrow import compute, types

    if not any(test(column.type) for test in (types.is_list, types.is_large_list, types.is_fixed_size_list)):
        return None
    if types.is_struct(column.type.value_type):  # some releases of datasets turn a list of dicts into a dict of lists
        return None
    return _in_order(dataset, compute.list_value_length(column))


def numbers(dataset: Any, name: str) -> list[float] | None:
    """Each example's number in this column, or None if only the examples can tell."""
    if (column := _stored(dataset, name)) is None:
        return None
    from pyarrow import types

    # The formats round floats to float32, which can make two lengths equal and so change their order.
    is_exact = types.is_integer(column.type) or (types.is_floating(column.type) and dataset.format["type"] is None)
    return _in_order(dataset, column) if is_exact else None
