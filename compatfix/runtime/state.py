"""All that compatfix remembers in this process. Nothing is kept on a trainer or a model, which may be pickled."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from compatfix.core.record import Fix, Hook
    from compatfix.runs import Run
    from compatfix.runtime.patching import Patcher


class Facts:
    """What happened in one run, or outside any."""

    def __init__(self) -> None:
        self.acted: dict[str, str] = {}  # the fixes that changed an outcome, each with what the user was told
        self.aside: dict[str, str] = {}  # the applied fixes that left the run alone, each with the reason
        self.alarms: list[str] = []
        self.plan = ""  # in words
        self.engine = ""
        self.loss: dict[str, Any] = {}  # the plan's essentials, for the run's record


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
        # While an old override runs: the arguments that it was not given, under the trainer's id and the method.
        self.withheld: dict[tuple[int, str], dict[str, Any]] = {}
        self.recorder: Any = None  # while Trainer computes a loss that is observed
        self.on_trial = False  # check() is taking steps, of which nothing is said or kept
        self.reset()

    def reset(self) -> None:
        """Forget all that `apply()` was told, and all that followed from it."""
        self.versions: dict[str, str | None] = {}
        self.wanted: set[str] = set()
        self.live: dict[str, list[Fix]] = {}  # by hooked module, the wanted fixes that suit the stack `settled_for`
        self.settled_for: dict[str, str | None] = {}
        self.strict: set[str] = set()
        self.excluded: dict[str, str] = {}  # these two hold the reason, by fix id
        self.failed: dict[str, str] = {}
        self.applied: dict[str, list[Patcher]] = {}
        self.said: set[str] = set()
        self.outside = Facts()  # such as while a model was loaded
        self.latest = Facts()  # of the latest run
        self.histories: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by trainer

    @property
    def facts(self) -> Facts:
        """Where what happens now belongs."""
        return self.latest if self.runs else self.outside

    def displaced(self, fix_id: str) -> list[str]:
        """The attributes of this fix that other code has replaced."""
        return [name for patcher in self.applied.get(fix_id, ()) for name in patcher.displaced()]


process = Process()
