"""Turns a path into lines of text."""

from __future__ import annotations

import codecs
import os
import re
import sys
from typing import NamedTuple

from compatfix.errors import CompatfixError

MAX_BYTES = 16 * 2**20

_INVISIBLE = {0xA0: " ", 0xFEFF: None}  # from a web page, and from files that were joined

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class BadInput(CompatfixError):
    """A file cannot be read as a list of versions."""


class File(NamedTuple):
    """A file's name, and its lines without their endings."""

    name: str
    lines: list[str]

    def at(self, number: int) -> str:
        """The place of a line, for a message."""
        return f"{self.name}:{number}"


def read(path: str, included_at: str = "") -> File:
    """Read a file, or standard input for "-"."""
    name = "<stdin>" if path == "-" else path
    prefix = f"{included_at}: " if included_at else ""
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1)
        else:
            with open(path, "rb") as stream:
                too_large = os.fstat(stream.fileno()).st_size > MAX_BYTES
                data = bytes(MAX_BYTES + 1) if too_large else stream.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"{prefix}cannot read {name}: {getattr(error, 'strerror', error)}") from error
    if len(data) > MAX_BYTES:
        raise BadInput(f"{prefix}{name} is larger than the limit of {MAX_BYTES // 2**20} MiB")
    # A byte that is not UTF-8 is harmless in a comment, and is reported with its line anywhere else.
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8-sig")
    file = File(name, re.split(r"\r\n|\r|\n", data.decode(encoding, errors="replace").translate(_INVISIBLE)))
    for number, line in enumerate(file.lines, 1):
        if "\0" in line:
            raise BadInput(f"{file.at(number)}: a NUL byte: the file is binary, or UTF-16 without a byte order mark")
    return file
