"""An installer's records of a package."""

from __future__ import annotations

from importlib import metadata
from typing import Any


class _Abridged(metadata.Distribution):
    """A record up to its version. Parsing hundreds of requirements and a README would be a tenth of our start-up."""

    def __init__(self, whole: metadata.Distribution) -> None:
        self._whole = whole

    def read_text(self, filename: str) -> str:
        before, field, rest = (self._whole.read_text(filename) or "").partition("\nVersion:")
        return before + field + rest.partition("\n")[0]

    def locate_file(self, path: Any) -> Any:
        return self._whole.locate_file(path)


def records(package: str) -> list[metadata.Distribution]:
    """In the order of the path, and only with their fields up to the version."""
    return [_Abridged(whole) for whole in metadata.distributions(name=package)]
