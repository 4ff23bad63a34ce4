"""The one way in which a fix acts on a call.

A fix reads the call, and returns nothing or an `Edit` with its proof. `dispatch` makes the edit and records it. If the
fix fails, the edit is undone, the fix is turned off, and the call goes on unpatched. `before` and `after` put such a
reader on a function. `around` is for a fix that must surround upstream's code, and `patching` guards it likewise.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, Generic, Optional, TypeVar, Union

from compatfix.core import guard, messages, order
from compatfix.core.calls import ABSENT, SAME_RESULT, Call, Edit
from compatfix.core.fix import Hook
from compatfix.core.patching import Patcher, Wrapper
from compatfix.core.state import process

C = TypeVar("C", bound=Call)
Reader = Callable[[C], Optional[Edit]]
Lazy = Union[Callable[..., Any], str]  # "module:name" is imported at its first call

LIBRARIES = ("accelerate", "transformers")  # for `imported_in`


def dispatch(patcher: Patcher, read: Reader[C], call: C) -> None:
    """Let one fix act on a call. compatfix's own errors are meant for the user, and are raised."""
    args, kwargs, result, earlier = call.args, dict(call.kwargs), call.result, call.cleanup.pop_all()
    try:
        with ExitStack() as undo:
            if edit := read(call):
                _make(edit, call, undo)
                if edit.proof is SAME_RESULT:
                    messages.helped(patcher.name, edit.proof)
                else:
                    messages.acted(patcher.name, edit.was, edit.now, edit.proof)
            undo.pop_all()
    except Exception as error:
        call.args, call.kwargs, call.result = args, kwargs, result
        call.cleanup.close()
        if guard.passes(error):
            raise
        guard.turn_off(patcher.fix_ids, error)
    finally:
        own = call.cleanup.pop_all()
        call.cleanup.push(earlier)
        call.cleanup.push(own)


def _make(edit: Edit, call: Call, undo: ExitStack[Any]) -> None:
    for name, value in edit.arguments.items():
        call[name] = value
    if edit.result is not ABSENT:
        call.result = edit.result
    for owner, name, value in edit.assign:
        before = owner.get(name, ABSENT) if isinstance(owner, MutableMapping) else getattr(owner, name, ABSENT)
        undo.callback(_assign, owner, name, before)
        _assign(owner, name, value)
    for context in edit.during:
        call.enter(context)
    if edit.action:
        edit.action()


def _assign(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, MutableMapping):
        owner.pop(name, None) if value is ABSENT else owner.update({name: value})
    else:
        delattr(owner, name) if value is ABSENT else setattr(owner, name, value)


def resolved(function: Lazy) -> Any:
    """The function, imported if need be."""
    if not isinstance(function, str):
        return function
    module, _, name = function.partition(":")
    return getattr(sys.modules.get(module), name, None) or getattr(import_module(module), name)


def _call(function: str, /, *args: Any, **kwargs: Any) -> Any:
    return resolved(function)(*args, **kwargs)


def lazy(function: Lazy) -> Callable[..., Any]:
    """The function, or one that imports it at its first call."""
    return partial(_call, function) if isinstance(function, str) else function


def installing(module: str, patch: Lazy, name: str = "", when: tuple[str, ...] = ()) -> Hook:
    """For a `patch(patcher, module)` whose code is not to be imported before it is due."""
    return Hook(module, lambda patcher, target: lazy(patch)(patcher, target), name, when)


def around(target: str, wrapper: Lazy, name: str = "", when: tuple[str, ...] = (), **options: Any) -> Hook:
    """`target` is "module:function" or "module:Class.method", and may list several after the colon.

    `wrapper(stock, ...)` gets each call. The `options` are those of `Patcher.wrap`.
    """
    return _hook(target, lambda patcher: lazy(wrapper), name, when, options)


def before(target: str, read: Lazy, when: tuple[str, ...] = (), **options: Any) -> Hook:
    """`read(call)` may edit the arguments, or what holds during the call."""
    return _hook(target, partial(reading_before, read=read), "", when, options)


def after(target: str, read: Lazy, when: tuple[str, ...] = (), **options: Any) -> Hook:
    """`read(call)` sees `call.result`, and may edit it."""
    return _hook(target, lambda patcher: partial(_after, patcher, lazy(read)), "", when, options)


def reading_before(patcher: Patcher, read: Lazy) -> Wrapper:
    """The same as a wrapper, for a target that is found only as the program runs."""
    return partial(_before, patcher, lazy(read))


def _before(patcher: Patcher, read: Reader[Call], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, args, kwargs)
    with call.cleanup:
        dispatch(patcher, read, call)
        return call.run()


def _after(patcher: Patcher, read: Reader[Call], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = Call(stock, args, kwargs)
    call.result = call.run()
    dispatch(patcher, read, call)
    return call.result


def _hook(target: str, make: Callable[[Patcher], Wrapper], name: str, when: tuple[str, ...], options: Any) -> Hook:
    module_name, _, paths = target.partition(":")

    def patch(patcher: Patcher, module: ModuleType) -> None:
        for class_name, _, function in (path.rpartition(".") for path in paths.split()):
            patcher.wrap(getattr(module, class_name) if class_name else module, function, make(patcher), **options)

    return Hook(module_name, patch, name, when)


class Stages(Generic[C]):
    """A phase of a call that a mechanism has wrapped, such as "after loading". `order` knows it by that name."""

    def __init__(self, phase: str) -> None:
        self.phase = phase
        self._installed: dict[tuple[Hook, Patcher], Reader[C]] = {}

    def add(self, read: Lazy, *kinds: Hook, name: str = "", when: tuple[str, ...] = ()) -> tuple[Hook, ...]:
        """The hooks that install the wrappers of these kinds, with `read` among their stages."""

        def register(kind: Hook, patcher: Patcher, module: object) -> None:
            patcher.set(self._installed, (kind, patcher), lazy(read))

        own = (Hook(kind.module, partial(register, kind), name, when or kind.when) for kind in kinds)
        return (*own, *kinds)

    def of(self, kind: Hook) -> list[tuple[Patcher, Reader[C]]]:
        """Those that are on, in order."""
        stages = [(patcher, read) for (own, patcher), read in self._installed.items() if own is kind]
        return sorted(stages, key=lambda stage: order.rank(self.phase, stage[0].name))

    def run(self, kind: Hook, call: C) -> None:
        """Let each act on the call."""
        for patcher, read in self.of(kind):
            if not patcher.fix_ids <= process.off:
                dispatch(patcher, read, call)
