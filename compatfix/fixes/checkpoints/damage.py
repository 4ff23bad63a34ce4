"""Whether a checkpoint was written to its end. Only the ends of its files are read, and nothing is unpickled."""

from __future__ import annotations

import json
import os
import re
import zipfile
from pathlib import Path

STATE = "trainer_state.json"  # Trainer writes it last

_CHECKPOINT = re.compile(r"checkpoint-(\d{1,18})")
_OF_A_RUN = ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth")
_BY_TORCH = (*_OF_A_RUN, "pytorch_model*.bin", "adapter_model.bin")
_WHOLE_MODEL = ("model.safetensors", "pytorch_model.bin")  # the index of shards is written after them
_WEIGHTS = (
    *_WHOLE_MODEL,
    *(f"{name}.index.json" for name in _WHOLE_MODEL),
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_MAX_HEADER = 100 * 2**20  # safetensors' own limit


def step_of(checkpoint: str) -> int | None:
    """The step in the name of a folder that Trainer named."""
    found = _CHECKPOINT.fullmatch(os.path.basename(os.path.normpath(checkpoint)))
    return int(found[1]) if found else None


def newest_first(folder: str) -> list[str]:
    """The paths of the checkpoints in an output folder."""
    paths = [os.path.join(folder, name) for name in os.listdir(folder) if step_of(name) is not None]
    return sorted(filter(os.path.isdir, paths), key=lambda path: step_of(path) or 0, reverse=True)


def of(checkpoint: str) -> str | None:
    """What is wrong with it, in a few words; None if nothing is."""
    folder = Path(checkpoint)
    if not (folder / STATE).is_file():
        return f"it has no {STATE}"
    return _cut_file(folder)


def is_model_alone(checkpoint: str) -> bool:
    """Whether it holds whole weights and nothing of a run's state, as `save_pretrained` leaves it."""
    folder = Path(checkpoint)
    has_state = any(any(folder.glob(pattern)) for pattern in (STATE, *_OF_A_RUN))
    return not has_state and any((folder / name).is_file() for name in _WEIGHTS) and not _cut_file(folder)


def _cut_file(folder: Path) -> str | None:
    checks = {STATE: _is_json, "*.safetensors": _has_its_tensors, **dict.fromkeys(_BY_TORCH, is_closed)}
    cut = (file for pattern, is_whole in checks.items() for file in sorted(folder.glob(pattern)) if not is_whole(file))
    return next((f"its {file.name} is cut short" for file in cut), None)


def _is_json(file: Path) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - 8, 0))
        if stream.read().rstrip().endswith(b"\n}"):  # only the outermost brace is not indented
            return True
    try:
        json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        return False
    return True


def _has_its_tensors(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if len(start) == 8 and length > _MAX_HEADER:
            return True  # it is of another format, such as a pointer of Git LFS
        try:
            header = json.loads(stream.read(length))
            end = max((entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"), default=0)
            return bool(file.stat().st_size >= 8 + length + end)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return False


def is_closed(file: Path) -> bool:
    """torch writes a zip file, whose directory comes last."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return not b"PK".startswith(stream.read(2)) or zipfile.is_zipfile(stream)
