"""Lets several fixes act on one upstream method through one wrapper, in an order that is written down."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, Union

from compatfix.core.record import Hook
from compatfix.errors import RefusalError
from compatfix.runtime import guard
from compatfix.runtime.patching import Patcher

T = TypeVar("T")
Name = Union[str, tuple[str, ...]]


@dataclass(eq=False)
class Call:
    """One call of a wrapped method. `kind` is the hook that installed the wrapper, such as `loading.MODEL`."""

    kind: Hook
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cleanup: ExitStack[Any] = field(init=False, default_factory=ExitStack)

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enter a context, which is left when upstream's method returns."""
        return self.cleanup.enter_context(context)

    def argument(self, position: int, name: str) -> Any:
        """An argument that can be passed by position, not counting `self`, or by keyword. None if it is not."""
        return self.args[position] if len(self.args) > position else self.kwargs.get(name)

    def set_argument(self, position: int, name: str, value: Any) -> None:
        """Replace or add such an argument."""
        if len(self.args) > position:
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs[name] = value


C = TypeVar("C", bound=Call)


class Stages(Generic[C]):
    """One phase of a wrapped call: the ids of the fixes that act in it, in order. A tuple of fixes shares a stage."""

    def __init__(self, *order: Name) -> None:
        self.order = order
        self._installed: dict[tuple[Name, Hook], Callable[[C], None]] = {}

    def add(self, fix_id: Name, stage: Callable[[C], None], *kinds: Hook) -> tuple[Hook, ...]:
        """The hooks that install the wrappers of these kinds, with `stage` in this fix's place."""
        if fix_id not in self.order:
            raise ValueError(f"{fix_id} has no place among these stages: {self.order}")

        def registering(kind: Hook) -> Hook:
            def register(patcher: Patcher, module: object) -> None:
                patcher.set(self._installed, (fix_id, kind), stage)

            return Hook(kind.module, register)

        return tuple(hook for kind in kinds for hook in (kind, registering(kind)))

    def run(self, call: C) -> None:
        """A stage that fails is undone and reported. A RefusalError is meant for the user, and is raised."""
        for fix_id in self.order:
            if stage := self._installed.get((fix_id, call.kind)):
                args, kwargs, earlier = call.args, dict(call.kwargs), call.cleanup.pop_all()
                try:
                    stage(call)
                except Exception as error:
                    call.args, call.kwargs = args, kwargs
                    call.cleanup.close()
                    if isinstance(error, RefusalError):
                        raise
                    guard.give_up([fix_id] if isinstance(fix_id, str) else fix_id, guard.describe(error), error)
                finally:
                    own = call.cleanup.pop_all()
                    call.cleanup.push(earlier)
                    call.cleanup.push(own)
