"""All that compatfix remembers in this process. Nothing is kept on a trainer or a model, which may be pickled."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compatfix.core.record import Hook
    from compatfix.runtime.patching import Patcher
    from compatfix.runtime.runs import Run


class Process:
    """What was asked for, what is in force, and what has happened."""

    def __init__(self) -> None:
        # No upstream module is imported under this lock, so a thread in the middle of an import can wait for it.
        self.lock = threading.RLock()
        self.awaited: set[str] = set()  # modules with an import hook, which wrapt cannot take back
        self.imported: set[str] = set()
        self.installed: dict[Hook, Patcher] = {}
        self.subscribers: dict[tuple[str, ...], Callable[[Run], None]] = {}  # by the fix ids that each serves
        self.runs: list[Run] = []  # those in progress, innermost last
        self.kept: dict[tuple[int, str], Any] = {}  # by those runs, under the trainer's id and a name
        self.recorder: Any = None  # while Trainer computes a loss that is observed
        self.reset()

    def reset(self) -> None:
        """Forget all that `apply()` was told, and all that followed from it."""
        self.versions: dict[str, str | None] = {}
        self.wanted: set[str] = set()
        self.strict: set[str] = set()
        self.excluded: dict[str, str] = {}  # these three hold the reason, by fix id
        self.failed: dict[str, str] = {}
        self.aside: dict[str, str] = {}  # applied fixes that left the latest run alone
        self.applied: dict[str, list[Patcher]] = {}
        self.said: set[str] = set()
        self.acted: dict[str, str] = {}  # what fixes changed outside a run, such as while a model was loaded
        self.acted_in_run: dict[str, str] = {}  # and in the latest run
        self.plan = ""  # the latest run's, in words

    def displaced(self, fix_id: str) -> list[str]:
        """The attributes of this fix that other code has replaced."""
        return [name for patcher in self.applied.get(fix_id, ()) for name in patcher.displaced()]


process = Process()
