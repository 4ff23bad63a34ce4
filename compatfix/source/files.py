"""Turns a path into text."""

from __future__ import annotations

import json
import os
import re
import sys
from typing import NamedTuple

from compatfix.errors import CompatfixError

MAX_BYTES, MAX_LINES = 16 * 2**20, 250_000

_INVISIBLE = {0xA0: " ", 0x200B: None, 0xFEFF: None}  # from a web page, and from files that were joined


class BadInput(CompatfixError):
    """A file cannot be read as what it was given for."""


class File(NamedTuple):
    """A file's name, and its text with newlines of one kind."""

    name: str
    text: str

    @property
    def lines(self) -> list[str]:
        """The lines, without their endings."""
        return self.text.split("\n")

    @property
    def base(self) -> str:
        """The name without its folder, in lower case."""
        return os.path.basename(self.name).lower()

    def at(self, number: int) -> str:
        """The place of a line, for a message."""
        return f"{self.name}:{number}"

    def place_of(self, text: str) -> str:
        """The place of the first line with this text, for formats whose parser keeps no line numbers."""
        start = self.text.find(text)
        return self.at(self.text.count("\n", 0, start) + 1) if start >= 0 else self.name

    def has(self, pattern: str) -> bool:
        """Whether a line starts with the pattern."""
        return bool(re.search(f"^(?:{pattern})", self.text, re.MULTILINE))

    def within_line_limit(self) -> File:
        """The file, unless it is too long to be read line by line."""
        if self.text.count("\n") > MAX_LINES:
            raise BadInput(f"{self.name} has more than the limit of {MAX_LINES:,} lines")
        return self

    def beside(self, path: str) -> str:
        """A path that the file names."""
        return os.path.join(os.path.dirname(self.name) or os.curdir, path.replace("\\", "/"))


def name_of(path: str) -> str:
    """What a message calls the path."""
    return "<stdin>" if path == "-" else path


def read_bytes(path: str, limit: int = MAX_BYTES, prefix: str = "") -> bytes:
    """The content of a file, or of standard input for "-"."""
    try:
        if path != "-":
            with open(path, "rb") as stream:
                data = None if os.fstat(stream.fileno()).st_size > limit else stream.read(limit + 1)
        elif sys.stdin is None:
            raise BadInput("standard input is closed")
        else:
            data = sys.stdin.buffer.read(limit + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"{prefix}cannot read {name_of(path)}: {getattr(error, 'strerror', error)}") from error
    if data is None or len(data) > limit:
        raise BadInput(f"{prefix}{name_of(path)} is larger than the limit of {limit // 2**20} MiB")
    return data


def read(path: str, included_at: str = "", limit: int = MAX_BYTES) -> File:
    """Read a file in UTF-8, UTF-16 or UTF-32."""
    return from_bytes(path, read_bytes(path, limit, f"{included_at}: " if included_at else ""))


def from_bytes(path: str, data: bytes) -> File:
    """The file with this content."""
    # A byte that is not UTF-8 is harmless in a comment, and is reported with its line anywhere else.
    text = data.decode(json.detect_encoding(data), errors="replace").translate(_INVISIBLE)
    file = File(name_of(path), text.replace("\r\n", "\n").replace("\r", "\n"))
    if "\0" in file.text:
        place = file.place_of("\0")
        raise BadInput(f"{place}: a NUL byte: this is a binary file, not text")
    return file
