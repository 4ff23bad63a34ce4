"""For patches that act outside a training run's hook: an error of compatfix's own leaves the stock behaviour."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from compatfix import runs


@contextmanager
def deciding(fix_id: str) -> Iterator[None]:
    """A block of compatfix's own code. If it raises, the fix stands aside and says so; under `strict` it raises."""
    try:
        yield
    except Exception as error:
        runs.give_up([fix_id], runs.describe(error), error)
