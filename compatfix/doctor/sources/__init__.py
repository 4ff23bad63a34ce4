"""Reads the versions of a stack that is not installed, from the files that people keep or paste. Offline."""

from __future__ import annotations

from collections.abc import Iterable

from compatfix.core.versions import Stack
from compatfix.doctor.sources import locks, reports, requirements
from compatfix.doctor.sources.claims import Claim, resolve
from compatfix.doctor.sources.files import read


def read_stack(paths: Iterable[str]) -> Stack:
    """The stack that these files describe together. The format of each is told from its content."""
    claims: list[Claim] = []
    for path in paths:
        file = read(path)
        reader = locks if locks.recognises(file) else reports if reports.recognises(file) else requirements
        claims += reader.claims(file)
    return resolve(claims)
