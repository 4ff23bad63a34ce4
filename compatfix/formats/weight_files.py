"""What a weight file holds, and whether it was written to its end. No tensor is read, and nothing is unpickled."""

from __future__ import annotations

import json
import math
import zipfile
from pathlib import Path
from typing import NamedTuple

_MAX_HEADER = 100 * 2**20  # safetensors' own limit


class Header(NamedTuple):
    """Of a safetensors file: each tensor's shape, and the size in bytes that the whole file must have."""

    shapes: dict[str, tuple[int, ...]]
    size: int


def header(file: Path) -> Header | None:
    """None for a file of another format, such as a Git LFS pointer. Raises ValueError for a damaged header."""
    with file.open("rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if len(start) == 8 and length > _MAX_HEADER:
            return None
        try:
            entries = {name: entry for name, entry in json.loads(stream.read(length)).items() if name != "__metadata__"}
            end = max((entry["data_offsets"][1] for entry in entries.values()), default=0)
            return Header({name: tuple(entry["shape"]) for name, entry in entries.items()}, 8 + length + end)
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{file.name} has a damaged header") from error


def names(folder: str | Path) -> dict[str, int] | None:
    """Each tensor of the model or adapter in a folder, with its number of values. None without safetensors."""
    files = [file for start in ("model", "adapter_model") for file in Path(folder).glob(f"{start}*.safetensors")]
    headers = [one for one in map(header, files) if one]
    return {name: math.prod(shape) for one in headers for name, shape in one.shapes.items()} if headers else None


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
