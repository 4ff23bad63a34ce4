"""Lets Trainer call an override that has an earlier release's signature."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from compatfix.core import functions, messages
from compatfix.core.calls import RAISES
from compatfix.core.patching import Patcher, Proxy, Wrapper
from compatfix.core.versions import Span, loaded_in

# While an old override runs: the arguments that it was not given, under the trainer's id and the method.
_withheld: dict[tuple[int, str], dict[str, Any]] = {}


class Added(NamedTuple):
    """A parameter that a method of Trainer gained.

    Unless `during` is given, the value that an old override cannot take is handed on when it calls `super()`.
    `during(trainer)` gives a context to run the override in, or None if the shim must stand aside.
    """

    method: str
    parameter: str
    since: str
    during: Callable[[Any], AbstractContextManager[Any] | None] | None = None


def when_used(patcher: Patcher, trainer_class: Any, adapt: Callable[[Any], None]) -> None:
    """Call `adapt(trainer)` whenever a trainer is made or started, so it matters not when its class was defined."""

    def adapting(stock: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapt(trainer)
        return stock(trainer, *args, **kwargs)

    for entry in ("__init__", "train", "evaluate", "predict"):
        patcher.wrap(trainer_class, entry, adapting)


def overrides_of(trainer: Any, method: str) -> Iterator[tuple[type, Any]]:
    """Each class among the trainer's bases, mixins too, with a version of the method that is not upstream's."""
    for owner in type(trainer).__mro__:
        own = vars(owner).get(method)
        if inspect.isfunction(own) and not functions.is_upstream(own):
            yield owner, getattr(owner, method)


def install(patcher: Patcher, trainer_class: Any, table: tuple[Added, ...]) -> None:
    """Shim the overrides that predate the rows of the table which this release has."""
    rows: dict[str, list[Added]] = {}
    for row in table:
        if loaded_in("transformers", Span(row.since)):
            rows.setdefault(row.method, []).append(row)
    orders = {method: functions.parameters(getattr(trainer_class, method)) for method in rows}
    seen: set[tuple[type, str]] = set()

    def shim(name: str, function: Any, method: str, trainer: Any = None) -> Wrapper | None:
        """A wrapper for the function, if it may need one. A call that fits passes through it."""
        signature = functions.signature(function)
        lacking = [row for row in rows[method] if row.parameter not in signature.parameters]
        bound_to = None if trainer is None else weakref.ref(trainer)  # the trainer holds the wrapper
        return partial(_call_old, patcher.name, name, signature, orders[method], lacking, bound_to) if lacking else None

    def adapt(trainer: Any) -> None:
        for method in rows:
            for owner, function in overrides_of(trainer, method):
                if (owner, method) not in seen and (wrapper := shim(f"{owner.__name__}.{method}", function, method)):
                    seen.add((owner, method))
                    patcher.wrap(owner, method, wrapper)
            assigned = vars(trainer).get(method)
            unseen = callable(assigned) and not isinstance(assigned, Proxy)
            if unseen and (wrapper := shim(f"the {method} assigned to the trainer", assigned, method, trainer)):
                vars(trainer)[method] = patcher.switched(assigned, wrapper)

    for method, added in rows.items():
        if added[0].during is None:
            patcher.wrap(trainer_class, method, partial(_hand_on, orders[method]))
    when_used(patcher, trainer_class, adapt)


def _binds(signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _call_old(
    fix_id: str,
    name: str,
    signature: inspect.Signature,
    order: list[str],
    lacking: list[Added],
    bound_to: Any,
    function: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if _binds(signature, args, kwargs):
        return function(*args, **kwargs)
    trainer, order = (args[0], order) if bound_to is None else (bound_to(), order[1:])
    names = {row.parameter for row in lacking}
    withheld = {key: value for key, value in (*zip(order, args), *kwargs.items()) if key in names}
    old_args = [value for key, value in zip(order, args) if key not in names]
    old_kwargs = {key: value for key, value in kwargs.items() if key not in names}
    during = lacking[0].during
    context = during(trainer) if during else _withholding((id(trainer), lacking[0].method), withheld)
    if context is None or not _binds(signature, old_args, old_kwargs):
        return function(*args, **kwargs)  # the error that the release gives
    messages.helped(fix_id, RAISES)
    spelling = ", ".join(f"{row.parameter}=None" for row in lacking)
    messages.say_once(
        f"{name} has a signature from before transformers {lacking[0].since}, so compatfix calls it with the old "
        f"arguments. Add `{spelling}` to update it."
    )
    with context:
        return function(*old_args, **old_kwargs)


@contextmanager
def _withholding(key: tuple[int, str], values: dict[str, Any]) -> Iterator[None]:
    outer = _withheld.get(key, {})
    _withheld[key] = {**outer, **values}
    try:
        yield
    finally:
        if outer:
            _withheld[key] = outer
        else:
            _withheld.pop(key, None)


def _hand_on(order: list[str], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps upstream's method: gives it what was kept from the old override that is calling it."""
    withheld = _withheld and _withheld.get((id(args[0]), stock.__name__))
    if not withheld:
        return stock(*args, **kwargs)
    given = dict(zip([name for name in order[1:] if name not in withheld], args[1:]))
    extra = dict(zip([name for name in order if name in withheld], args[1 + len(given) :]))
    return stock(args[0], **{**withheld, **given, **extra, **kwargs})
