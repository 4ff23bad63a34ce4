"""An error in a fix's own code turns the fix off, and is reported. Under `strict` it is raised."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from compatfix.core import catalogue, messages
from compatfix.core.state import process
from compatfix.errors import CompatfixError, PatchError

_THEIRS = "_from_users_code"


@contextmanager
def fail_safe(fix_id: str) -> Iterator[None]:
    """For a fix's code that the gate does not call: in a generator, a hook of torch's, or a plain closure."""
    try:
        yield
    except Exception as error:
        if passes(error):
            raise
        turn_off([fix_id], error)


@contextmanager
def users_code() -> Iterator[None]:
    """For a fix that runs the user's or a library's code by itself. What that raises is no error of the fix."""
    try:
        yield
    except Exception as error:
        vars(error)[_THEIRS] = True
        raise


def passes(error: Exception) -> bool:
    """Whether the user is meant to see this error, as compatfix's own classes are."""
    return isinstance(error, CompatfixError) or _THEIRS in vars(error)


def stand_aside(fix_ids: Iterable[str], reason: str, message: str = "", quietly: bool = False) -> None:
    """Have `status()` say why these fixes are not applied to this run, and log it once."""
    applied = sorted(fix_id for fix_id in fix_ids if fix_id in process.applied)
    process.facts.aside.update(dict.fromkeys(applied, reason))
    if applied:
        message = message or f"not applied in this run ({', '.join(applied)}): {reason}."
        messages.say_once(message, logging.INFO if quietly else logging.WARNING)


def describe(error: Exception) -> str:
    """An error of compatfix's own, as the reason why a fix is not applied."""
    return f"compatfix had an internal error, {type(error).__name__}: {error}"


def turn_off(fix_ids: Iterable[str], cause: Exception | str) -> None:
    """For the rest of the process, with the fixes that require these. Another rank's error comes as its description.

    Among ranks, the patches stay until the run ends, so that each still joins the others' collectives.
    """
    failing, reason = set(fix_ids) & process.applied.keys(), cause if isinstance(cause, str) else describe(cause)
    if failing & process.strict:
        raise PatchError(f"{', '.join(sorted(failing))}: {reason}") from (None if isinstance(cause, str) else cause)
    if failing - process.failed.keys():
        messages.say_once(f"turned off ({', '.join(sorted(failing))}): {reason}.", any_rank=not isinstance(cause, str))
    process.facts.aside.update(dict.fromkeys(failing, reason))
    process.failed.update(dict.fromkeys(failing, f"turned off: {reason}"))
    distributed = getattr(sys.modules.get("torch"), "distributed", None)
    if not (process.running and distributed and distributed.is_available() and distributed.is_initialized()):
        remove_failed()


def remove_failed() -> None:
    """Take off the patches that only failed fixes need."""
    with process.lock:
        off = {fix_id for fix_id in process.applied if catalogue.with_requirements([fix_id]) & process.failed.keys()}
        process.off |= off
        for fix_id in off:
            del process.applied[fix_id]
        for hook in [hook for hook, patcher in process.installed.items() if off and patcher.fix_ids <= process.off]:
            process.installed.pop(hook).undo()
