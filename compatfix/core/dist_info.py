"""An installer's records of a package."""

from __future__ import annotations

from importlib import metadata
from typing import Any


class _Abridged(metadata.Distribution):
    """A record up to its requirements. Parsing hundreds of those and a README would be a tenth of our start-up."""

    def __init__(self, whole: metadata.Distribution) -> None:
        self._whole = whole

    def read_text(self, filename: str) -> str:
        text = self._whole.read_text(filename) or ""
        head = text.partition("\nRequires-Dist:")[0]
        return head if "\nVersion:" in head else text  # the fields may come in any order

    def locate_file(self, path: Any) -> Any:
        return self._whole.locate_file(path)


def records(package: str) -> list[metadata.Distribution]:
    """In the order of the path, and only with their first fields, such as the version."""
    return [_Abridged(whole) for whole in metadata.distributions(name=package)]
