"""The small JSON files of a saved model."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from compatfix.errors import CompatfixError

Json = dict[str, Any]


def read(file: Path) -> Json:
    """A JSON object, or an error that names the file."""
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise CompatfixError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CompatfixError(f"{file} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise CompatfixError(f"{file} is not a JSON object")
    return content


def dumps(content: Json) -> bytes:
    """In the layout that the libraries use."""
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def replace(file: Path, content: bytes) -> None:
    """Write a file in one step, so that a crash leaves the old one or the new one. It keeps its permissions."""
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=".compatfix-") as scratch:
        (new := Path(scratch, file.name)).write_bytes(content)
        if file.exists():
            shutil.copymode(file, new)
        os.replace(new, file)
