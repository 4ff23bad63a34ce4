"""Reads the versions of a stack that is not installed, from the files that people keep or paste. Offline."""

from __future__ import annotations

from collections.abc import Iterable

from ..versions import Stack
from . import locks, reports, requirements
from .claims import Claim, resolve
from .files import read


def read_stack(paths: Iterable[str]) -> Stack:
    """The stack that these files describe together. The format of each is told from its content."""
    claims: list[Claim] = []
    for path in paths:
        file = read(path)
        reader = locks if locks.recognises(file) else reports if reports.recognises(file) else requirements
        claims += reader.claims(file)
    return resolve(claims)
