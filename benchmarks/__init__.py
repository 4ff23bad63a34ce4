"""What compatfix costs. Each figure is a ratio of two measurements from the same run."""

from __future__ import annotations

from typing import NamedTuple


class Figure(NamedTuple):
    """A result, and whether it meets its target."""

    name: str
    result: str
    target: str
    met: bool
