"""Which fixes are in force in this process, and what they have done. What one fix remembers is in its own module."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from compatfix.core.fix import Hook

if TYPE_CHECKING:
    from compatfix.core.patching import Patcher


class Facts:
    """What happened in one run, or outside any. Of a `trial`, which `check` makes, nothing is said or recorded."""

    def __init__(self, trial: bool = False) -> None:
        self.trial = trial
        self.acted: dict[str, str] = {}  # the fixes that changed an outcome, each with what the user was told
        self.aside: dict[str, str] = {}  # the applied fixes that left the run alone, each with the reason
        self.alarms: list[str] = []
        self.said: set[str] = set()
        self.plan = ""  # in words
        self.resume = ""  # the plan of a resume, in words
        self.loss: dict[str, Any] = {}  # the plan's essentials, for the run's record
        # Each completes `acted` from values that are still on a device, so it is called only when `acted` is read.
        self.deferred: list[Callable[[], None]] = []

    def settled(self) -> Facts:
        """These facts, up to date."""
        for settle in self.deferred:
            settle()
        return self


# Those of the run in progress. A thread has its own, and a run within another's callback hides the outer one's.
_running: ContextVar[Facts | None] = ContextVar("running", default=None)


class Process:
    """What was asked for, what is in force, and what has happened."""

    def __init__(self) -> None:
        # No upstream module is imported under this lock, so a thread in the middle of an import can wait for it.
        self.lock = threading.RLock()
        self.awaited: set[str] = set()  # modules with an import hook, which wrapt cannot take back
        self.happened: set[str] = set()  # the imports, and the other events that hooks wait for
        self.installed: dict[Hook, Patcher] = {}
        self.observer: Any = None  # while Trainer computes a loss that is observed
        self.reset()

    def reset(self) -> None:
        """Forget all that `apply()` was told, and all that followed from it."""
        self.versions: dict[str, str | None] = {}
        self.wanted: set[str] = set()
        self.is_implicit = False  # no code of this process has asked for them
        self.settled_for: dict[str, str | None] = {}
        self.waiting: dict[
            str, list[str]
        ] = {}  # by event: the fixes that suit the stack `settled_for`, and wait for it
        self.watchers: dict[str, list[Patcher]] = {}  # by fix id: what looks out for its events
        self.strict: set[str] = set()
        self.silenced: set[str] = set()  # invariants
        self.excluded: dict[str, str] = {}  # these two hold the reason, by fix id
        self.failed: dict[str, str] = {}
        self.off: set[str] = set()  # those that failed while they ran, and those that require them
        self.proofs: dict[str, str] = {}  # for each fix that has acted in this process
        self.has_watched = False
        self.applied: dict[str, list[Patcher]] = {}
        self.said: set[str] = set()  # of the process itself, such as that compatfix is on
        self.outside = Facts()  # since the latest run began, such as while a model was loaded
        self.latest = Facts()

    @property
    def running(self) -> Facts | None:
        """The facts of the run that the calling code is part of."""
        return _running.get()

    @property
    def facts(self) -> Facts:
        """Where what happens now belongs."""
        return _running.get() or self.outside

    def begin(self) -> Facts:
        """The facts of a new run. It takes over what happened since the last one, as its model and data were made."""
        facts, outer = Facts(), self.running
        if outer is None:
            facts, self.outside = self.outside, facts
        return outer if outer and outer.trial else facts

    @contextmanager
    def within(self, facts: Facts) -> Iterator[Facts]:
        """A block whose events belong to these facts."""
        token = _running.set(facts)
        self.latest = self.latest if facts.trial else facts
        try:
            yield facts
        finally:
            _running.reset(token)
            self.latest = self.latest if facts.trial else facts

    def displaced(self, fix_id: str) -> list[str]:
        """The attributes of this fix that other code has replaced."""
        return [name for patcher in self.applied.get(fix_id, ()) for name in patcher.displaced()]


process = Process()
