"""Single tensors out of a model's weight files, read only when they are asked for."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from compatfix.core.protocols import Tensor
from compatfix.core.tensors import is_cast_of

_ROWS = 2048  # that are compared at once


class Stored:
    """The tensors in these files, by their saved names."""

    def __init__(self, files: Iterable[str]) -> None:
        from safetensors import safe_open

        self._holders: dict[str, Any] = {}  # by name: an open safetensors file, or a dict of memory-mapped tensors
        for file in files:
            if file.endswith(".safetensors"):
                holder = safe_open(file, "pt")
            else:
                holder = sys.modules["torch"].load(file, map_location="cpu", weights_only=True, mmap=True)
            self._holders.update(dict.fromkeys(holder.keys(), holder))

    @property
    def names(self) -> list[str]:
        """Those of all the files."""
        return list(self._holders)

    def shape(self, name: str) -> tuple[int, ...]:
        """Without reading the tensor."""
        holder = self._holders[name]
        return tuple(holder[name].shape if isinstance(holder, dict) else holder.get_slice(name).get_shape())

    def tensor(self, name: str, rows: slice | None = None) -> Tensor:
        """The whole tensor, or some of its rows."""
        holder = self._holders[name]
        if isinstance(holder, dict):
            return holder[name] if rows is None else holder[name][rows]
        return holder.get_tensor(name) if rows is None else holder.get_slice(name)[rows]

    def gives(self, path: str, value: Tensor) -> bool:
        """Whether loading gives a model's tensor this value, but for a cast or for rows that were cut off its end.

        A tensor whose name is not in the files may be tied or renamed, so any saved one can give it.
        """
        named = [name for name in self._holders if f".{name}".endswith(f".{path}") or path.endswith(f".{name}")]
        return any(self._begins_with(name, value.detach()) for name in named or self._holders)

    def _begins_with(self, name: str, value: Tensor) -> bool:
        shape = self.shape(name)
        if len(shape) != value.ndim or shape[1:] != value.shape[1:] or shape[:1] < tuple(value.shape[:1]):
            return False
        if not shape:
            return is_cast_of(value.cpu(), self.tensor(name))
        parts = (slice(start, min(start + _ROWS, len(value))) for start in range(0, len(value), _ROWS))
        return all(is_cast_of(value[rows].cpu(), self.tensor(name, rows)) for rows in (slice(0, 1), *parts))
