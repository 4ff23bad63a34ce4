"""A value that a call was given or returned, as a bounded table of its parts: types, shapes, hashes and sketches."""

from __future__ import annotations

import hashlib
import sys
from collections import UserDict
from typing import Any

from compatfix.comparing.calls import Leaves
from compatfix.core.protocols import Tensor

_LEAVES, _ITEMS, _DEPTH = 96, 2048, 6  # that are kept of a value; that are read of a list; and of nesting
_TOKENS, _CHARACTERS, _FLOATS, _INTEGERS = 512, 2000, 4096, 2**20  # that are kept, and read, of one part
_OF_TOKENS = ("", ".input_ids", ".labels", ".sequences")
_CACHES = ("past_key_values", "cache_params", "mems")  # each release has its own form of them


def digest(text: object) -> str:
    """A short hash of its `repr`."""
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:8]


class Summary:
    """`leaves` holds the parts by their paths, such as `[0].score`. What does not fit is summed up under `...`.

    With `whole` it keeps texts and token ids, from column `start` on, and their pieces if there is a `tokenizer`.
    Floats at positions that `mask` hides are left out, since nothing defines them.
    """

    def __init__(
        self, value: object, whole: bool = False, tokenizer: Any = None, mask: Tensor = None, start: int = 0
    ) -> None:
        self.leaves: Leaves = {}
        self._whole, self._tokenizer, self._mask, self._start = whole, tokenizer, mask, start
        self._rest: list[dict[str, Any]] = []
        self._add("", value, _DEPTH)
        if self._rest:
            numbers = [leaf.pop("number") for leaf in self._rest if "number" in leaf]
            numbers += [float(leaf.pop("sketch").split()[1]) for leaf in self._rest if "sketch" in leaf]
            self.leaves["..."] = {"type": "list", "digest": digest(self._rest), **self._floats(numbers)}

    def _keep(self, path: str, leaf: dict[str, Any]) -> None:
        if len(self.leaves) < (_LEAVES if self._whole else _LEAVES // 4):
            self.leaves[path] = leaf
        else:
            self._rest.append({name: part for name, part in leaf.items() if name not in ("text", "ids", "pieces")})

    def _add(self, path: str, value: Any, depth: int) -> None:
        """An object of any other type is passed over. It may be an iterator, which reading would use up."""
        numpy, torch = sys.modules["numpy"], sys.modules.get("torch")
        value = value.item() if isinstance(value, numpy.generic) else value
        if isinstance(value, str):
            shown = self._whole or (len(value) <= 20 and value.isidentifier())
            self._keep(
                path, {"type": "str", "digest": digest(value), **({"text": value[:_CHARACTERS]} if shown else {})}
            )
        elif value is None or isinstance(value, int):
            self._keep(path, {"type": type(value).__name__, "value": value})
        elif isinstance(value, float):
            self._keep(path, {"type": "float", "number": value} if abs(value) < 1e30 else {"type": "float"})
        elif torch and isinstance(value, torch.Tensor):
            self._keep(path, {"type": "Tensor", **self._array(path, value.detach())})
        elif isinstance(value, numpy.ndarray) or type(value).__module__.startswith("PIL."):
            self._keep(path, {"type": "ndarray", **self._array(path, numpy.asarray(value))})
        elif isinstance(value, (dict, UserDict)) and depth:
            self._keep(path, {"type": "dict"})
            for name in sorted((name for name in value if name not in _CACHES), key=str)[:_ITEMS]:
                self._add(f"{path}.{str(name)[:40]}", value[name], depth - 1)
        elif isinstance(value, (list, tuple)) and depth:
            self._sequence(path, value, depth)

    def _sequence(self, path: str, items: Any, depth: int) -> None:
        leaf, stride = {"type": "list", "shape": str(len(items))}, len(items) // _ITEMS + 1
        if items and all(type(item) is int for item in items[:_INTEGERS]):
            self._keep(path, {**leaf, **self._integers(path, [items[:_INTEGERS]])})
        elif items and all(type(row) is list and row and type(row[0]) is int for row in items[::stride]):
            self._keep(path, {**leaf, **self._integers(path, items[::stride])})
        elif len(items) > 8 and all(type(item) is float for item in items[::stride]):
            self._keep(path, {**leaf, **self._floats(items[::stride])})
        else:
            self._keep(path, leaf)
            for place in range(0, len(items), stride if len(self._rest) < 4 * _ITEMS else len(items) + 1):
                self._add(f"{path}[{place}]", items[place], depth - 1)

    def _array(self, path: str, array: Any) -> dict[str, Any]:
        leaf, dtype = {"shape": "x".join(map(str, array.shape))}, str(array.dtype)
        if getattr(array, "is_meta", False) or getattr(array, "is_sparse", False) or 0 in array.shape:
            return leaf
        flat = array.reshape(-1)
        if "float" in dtype:
            positions = range(0, len(flat), len(flat) // _FLOATS | 1)[:_FLOATS]
            values = flat[:: positions.step][:_FLOATS].tolist()
            if self._mask is not None and array.ndim > 2 and tuple(array.shape[:2]) == tuple(self._mask.shape):
                counted, width = self._mask.reshape(-1).tolist(), len(flat) // self._mask.numel()
                values = [value if counted[position // width] else 0.0 for position, value in zip(positions, values)]
            return {**leaf, **self._floats(values)}
        if "int" not in dtype and "bool" not in dtype:
            return leaf
        rows = array if array.ndim == 2 else flat[:: len(flat) // _INTEGERS + 1][None]
        return {**leaf, **self._integers(path, rows[:: len(flat) // _INTEGERS + 1].tolist())}

    def _floats(self, values: list[float]) -> dict[str, Any]:
        """Scores of minus infinity mark forbidden tokens, and count as 0. NaN stays."""
        if not values:
            return {}
        import torch

        from compatfix.comparing import sketches

        tensor = torch.tensor(values[:: len(values) // _FLOATS + 1], dtype=torch.float64, device="cpu")
        return {"sketch": sketches.of(tensor.masked_fill(tensor.abs() > 1e30, 0))}

    def _integers(self, path: str, rows: list[list[int]]) -> dict[str, Any]:
        leaf: dict[str, Any] = {"digest": digest([list(row) for row in rows])}
        if self._whole and path in _OF_TOKENS:
            rows = rows[: _TOKENS // 16]
            kept = [row[self._start :][: max(_TOKENS // len(rows), 64)] for row in rows]
            leaf["ids"] = [" ".join(map(str, row)) for row in kept]
            if self._tokenizer is not None:
                leaf["pieces"] = [" ".join(map(self._piece, row)) for row in kept]
        return leaf

    def _piece(self, token: int) -> str:
        piece = self._tokenizer.convert_ids_to_tokens(token) if token >= 0 else None
        return str(piece or token).replace(" ", "▁")
