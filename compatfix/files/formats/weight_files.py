"""What a weight file holds, and whether it was written to its end. No tensor is read, and nothing is unpickled."""

from __future__ import annotations

import json
import math
import operator
import zipfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from compatfix.errors import CompatfixError

_MAX_HEADER = 100 * 2**20  # safetensors' own limit
_BLOCK = 2**20
_EMBEDDINGS = ("embed", "wte", "shared")

NO_HEAD, COPIED_HEAD, OWN_HEAD = "none", "a copy of the embeddings", "its own"


class DamagedWeightsError(CompatfixError, ValueError):
    """A safetensors file whose header cannot be read."""


class Header(NamedTuple):
    """Of a safetensors file: each tensor's shape, and its first and last byte; and the size of the whole file."""

    shapes: dict[str, tuple[int, ...]]
    places: dict[str, tuple[int, int]]
    size: int

    @property
    def wide_values(self) -> int:
        """How many of its values take four bytes."""
        sizes = ((math.prod(self.shapes[name]), end - start) for name, (start, end) in self.places.items())
        return sum(values for values, size in sizes if size == 4 * values)


def header(file: Path) -> Header | None:
    """None for a file of another format, such as a Git LFS pointer. Raises ValueError for a damaged header."""
    with file.open("rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if len(start) == 8 and length > _MAX_HEADER:
            return None
        try:
            entries = {name: entry for name, entry in json.loads(stream.read(length)).items() if name != "__metadata__"}
            shapes = {name: tuple(map(operator.index, entry["shape"])) for name, entry in entries.items()}
            offsets = {name: map(operator.index, entry["data_offsets"]) for name, entry in entries.items()}
            places = {name: (8 + length + start, 8 + length + end) for name, (start, end) in offsets.items()}
            return Header(shapes, places, max((end for _, end in places.values()), default=8 + length))
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise DamagedWeightsError(f"{file} has a damaged header") from error


def names(folder: str | Path) -> dict[str, int] | None:
    """Each tensor of the model or adapter in a folder, with its number of values. None without safetensors."""
    files = [file for start in ("model", "adapter_model") for file in Path(folder).glob(f"{start}*.safetensors")]
    headers = [one for one in map(header, files) if one]
    return {name: math.prod(shape) for one in headers for name, shape in one.shapes.items()} if headers else None


def head(folder: Path) -> str | None:
    """Whether a model's files hold an `lm_head`, and if it differs from the embeddings. None without safetensors."""
    headers = {file: found for file in folder.glob("model*.safetensors") if (found := header(file))}
    tensors = {name: (one.shapes[name], file, one.places[name]) for file, one in headers.items() for name in one.shapes}
    for file, found in headers.items():
        if not all(0 <= start <= end <= file.stat().st_size for start, end in found.places.values()):
            raise DamagedWeightsError(f"{file} is shorter than its header says")
    own = next((tensors[name] for name in tensors if f".{name}".endswith(".lm_head.weight")), None)
    if own is None:
        return NO_HEAD if headers else None
    tables = (one for name, one in tensors.items() if one[0] == own[0] and any(part in name for part in _EMBEDDINGS))
    return COPIED_HEAD if any(_same_bytes(own[1:], table[1:]) for table in tables) else OWN_HEAD


def _same_bytes(*both: tuple[Path, tuple[int, int]]) -> bool:
    def blocks(file: Path, place: tuple[int, int]) -> Iterator[bytes]:
        with file.open("rb") as stream:
            stream.seek(place[0])
            yield from (stream.read(min(_BLOCK, place[1] - start)) for start in range(*place, _BLOCK))

    return all(one == other for one, other in zip_longest(blocks(*both[0]), blocks(*both[1])))


def is_complete(file: Path) -> bool:
    """For a safetensors file, or one of `torch.save`, which is a zip file whose directory comes last."""
    if not file.is_file():
        return False
    if file.suffix == ".safetensors":
        try:
            found = header(file)
        except ValueError:
            return False
        return found is None or file.stat().st_size >= found.size
    with file.open("rb") as stream:
        return not b"PK".startswith(stream.read(2)) or zipfile.is_zipfile(stream)
