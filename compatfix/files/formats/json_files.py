"""The small JSON files of a saved model."""

from __future__ import annotations

import json
import os
import shutil
import uuid
from contextlib import suppress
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


def dumps(content: Json, is_ascii: bool = True) -> bytes:
    """In the layout that the libraries use. PEFT reads its file in the locale's encoding, so that must be ASCII."""
    return (json.dumps(content, indent=2, ensure_ascii=is_ascii) + "\n").encode(errors="backslashreplace")


def replace(file: Path, content: bytes) -> None:
    """Write a file in one step, so that a crash leaves the old one or the new one. It keeps its permissions.

    The draft lies beside it: on Windows, a file from a temporary folder would keep that folder's owner-only rights.
    """
    draft = file.with_name(f".compatfix-{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        if file.exists():
            with suppress(OSError):  # a bucket mount has no permissions
                shutil.copymode(file, draft)
        os.replace(draft, file)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
