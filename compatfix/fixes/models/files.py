"""What a saved model's files hold, read from their headers."""

from __future__ import annotations

import json
import math
import os


def _header(path: str) -> dict[str, int]:
    with open(path, "rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    return {name: math.prod(entry["shape"]) for name, entry in entries.items() if name != "__metadata__"}


def names(folder: str) -> dict[str, int] | None:
    """Each tensor's name and number of values. None if the folder has no weights in safetensors."""
    found = os.listdir(folder) if os.path.isdir(folder) else []
    paths = [one for one in found if one.startswith(("model", "adapter_model")) and one.endswith(".safetensors")]
    if not paths:
        return None
    return {name: size for path in paths for name, size in _header(os.path.join(folder, path)).items()}
