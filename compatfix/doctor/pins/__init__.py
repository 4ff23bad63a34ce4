"""Where versions are read from: this environment, or the files that people keep or paste. Offline."""

from __future__ import annotations

from collections.abc import Sequence

from compatfix.core.versions import Stack


def read_stack(paths: Sequence[str]) -> Stack:
    """The stack that these files describe together. Without a file it is empty."""
    if not paths:
        return {}
    from compatfix.doctor.pins import claims, formats
    from compatfix.source import files

    return claims.resolve((claim for path in paths for claim in formats.claims(files.read(path))), paths)
