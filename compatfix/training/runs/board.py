"""Where ranks leave notes for each other. Unlike a collective, it hangs no rank when another has stopped early."""

from __future__ import annotations

import itertools
import json
import sys
import time
from contextlib import suppress
from typing import Any

_PATIENCE = 5.0  # seconds; ranks that reduce gradients are never that far apart
_NUMBERS = itertools.count()


class Board:
    """Every rank makes one at the same point of a run. It uses the store of torch's process group."""

    def __init__(self, topic: str) -> None:
        distributed = sys.modules["torch"].distributed
        self._ranks = distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1
        if self._ranks > 1:
            self._store, self._rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
            self._prefix = f"compatfix/{next(_NUMBERS)}/{topic}"

    def post(self, name: object, note: Any) -> None:
        """Leave plain data under a name."""
        with suppress(RuntimeError):  # the store has ended with the first rank
            if self._ranks > 1:
                self._store.set(f"{self._prefix}/{name}/{self._rank}", json.dumps(note))

    def read(self, name: object) -> list[Any]:
        """The notes of that name, from this rank and the next. Nothing if one of them does not come."""
        if self._ranks == 1:
            return []
        keys = [f"{self._prefix}/{name}/{rank % self._ranks}" for rank in (self._rank, self._rank + 1)]
        deadline = time.monotonic() + _PATIENCE
        with suppress(RuntimeError, AttributeError):  # before torch 2.2 a store cannot be asked without waiting
            while not self._store.check(keys):
                if time.monotonic() > deadline:
                    return []
                time.sleep(0.002)
            return [json.loads(self._store.get(key)) for key in keys]
        return []
