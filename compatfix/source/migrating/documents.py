"""A script or a notebook as it is on the disk, so that only what is rewritten changes in it."""

from __future__ import annotations

import io
import json
import re
import tokenize
from collections.abc import Mapping
from functools import cached_property, partial

from compatfix.source import code
from compatfix.source.files import BadInput, File

_SOURCE = re.compile(r'"source"\s*:\s*')


class Document:
    """Raises BadInput if it cannot be read or parsed."""

    def __init__(self, path: str, data: bytes, unread: list[str]) -> None:
        self.path, self.is_notebook = path, path.lower().endswith(".ipynb")
        try:
            self.encoding = (
                json.detect_encoding(data)
                if self.is_notebook
                else tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            )
            self.text = data.decode(self.encoding)
        except (SyntaxError, UnicodeError, LookupError) as error:
            raise BadInput(f"{path}: {error}") from error
        self.pieces = list(code.pieces_of(File(path, re.sub("\r\n?", "\n", self.text)), self.is_notebook, unread))

    @cached_property
    def _cells(self) -> dict[int, tuple[int, int, str]]:
        """By its number, where each cell's source stands in the JSON, and its text."""
        found, cells, decoder = {}, enumerate(json.loads(self.text)["cells"], 1), json.JSONDecoder()
        keys = _SOURCE.finditer(self.text)
        for number, cell in cells:
            for key in keys if "source" in cell else ():  # metadata may have such a key too
                value, end = decoder.raw_decode(self.text, key.end())
                if value == cell["source"]:
                    found[number] = key.end(), end, "".join(value)
                    break
        return found

    def source(self, cell: int | None) -> str:
        """Of the file, or of one cell."""
        return self.text if cell is None else self._cells[cell][2]

    def with_sources(self, sources: Mapping[int | None, str]) -> bytes:
        """The file's new content."""
        text, parts, at = sources.get(None, self.text), [], 0
        for cell in sorted(filter(None, sources)):
            start, end, _ = self._cells[cell]
            parts += [text[at:start], _spelled_like(text[start:end], sources[cell])]
            at = end
        return "".join([*parts, text[at:]]).encode(self.encoding)


def _spelled_like(old: str, source: str) -> str:
    """A cell's source is one string, or a list of lines with the notebook's own indentation."""
    spell = partial(json.dumps, ensure_ascii=old.isascii())
    if not old.startswith("["):
        return spell(source)
    inner = old[1:-1]
    lead, trail = inner[: len(inner) - len(inner.lstrip())], inner[len(inner.rstrip()) :]
    lines = ("," + (lead or " ")).join(map(spell, io.StringIO(source, newline="\n")))
    return f"[{lead}{lines}{trail}]"
