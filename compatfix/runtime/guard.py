"""An error in compatfix's own code leaves the unpatched behaviour, and is reported. Under `strict` it is raised."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from compatfix.errors import PatchError, RefusalError
from compatfix.runtime import messages
from compatfix.runtime.state import process


@contextmanager
def fail_safe(fix_id: str) -> Iterator[None]:
    """Catch any error but a refusal in a block of compatfix's own code, and go on without this fix."""
    try:
        yield
    except RefusalError:
        raise
    except Exception as error:
        give_up([fix_id], describe(error), error)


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


def give_up(fix_ids: Iterable[str], reason: str, cause: Exception | None = None) -> None:
    """Go on without these fixes because of an error in compatfix itself; or raise, under `strict`."""
    fix_ids = list(fix_ids)
    if process.strict.intersection(fix_ids):
        raise PatchError(f"{', '.join(sorted(fix_ids))}: {reason}") from cause
    stand_aside(fix_ids, reason)
