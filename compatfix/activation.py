"""apply, revert and status: which patches are wanted, and installing each once its module is imported."""

from __future__ import annotations

import importlib
import logging
import sys
import threading
from collections.abc import Iterable
from functools import partial

import wrapt

from . import catalogue, notices, standing, versions
from .errors import PatchError
from .fix import Fix, Hook
from .patching import Patcher
from .report import APPLIED, DISPLACED, EXCLUDED, FAILED, NOT_NEEDED, PENDING, FixStatus, Report

# No upstream module is imported under this lock, so a thread in the middle of an import can safely wait for it.
_lock = threading.RLock()
_wanted: set[str] = set()
_excluded: dict[str, str] = {}
_strict: set[str] = set()
_failed: dict[str, str] = {}
_installed: dict[Hook, Patcher] = {}
_watched: set[str] = set()
_imported: set[str] = set()
_recorded: dict[str, str | None] = {}


def apply(only: Iterable[str] | None, exclude: Iterable[str] | None, strict: bool) -> Report:
    """See `compatfix.apply`."""
    chosen = catalogue.with_requirements(catalogue.BY_ID if only is None else catalogue.ids(only))
    excluded = dict.fromkeys(catalogue.ids(exclude or ()), "by exclude=") | catalogue.excluded_by_environment()
    _watch(hook.module for fix in catalogue.FIXES for hook in fix.hooks)
    with _lock:
        if not _wanted:
            _recorded.clear()
        wanted = (_wanted | chosen) - set(excluded)
        if wanted != _wanted or (strict and _failed):
            _uninstall()  # wrappers must nest in the catalogue's order, so a new choice starts afresh
        _wanted.clear()
        _wanted.update(wanted)
        _excluded.update(excluded)
        if strict:
            _strict.update(chosen)
        _settle()
        return status()


def apply_at_startup() -> None:
    """`apply()` for `compatfix run`. Launchers and workers come here too, so only a main process that trains speaks."""

    def announce_in_main_process(module: object) -> None:
        workers = sys.modules.get("multiprocessing")
        if _wanted and (workers is None or workers.current_process().name == "MainProcess"):
            announce()

    apply(None, None, strict=False)
    wrapt.register_post_import_hook(announce_in_main_process, "transformers.modeling_utils")


def revert() -> None:
    """See `compatfix.revert`."""
    with _lock:
        _uninstall()
        for kept in (_wanted, _excluded, _strict, _recorded):
            kept.clear()
        notices.forget()


def status() -> Report:
    """See `compatfix.status`."""
    with _lock:
        stack = _stack()
        return Report(stack, tuple(_status(fix, stack) for fix in catalogue.FIXES))


def announce() -> None:
    """Log the one line that tells what is applied; as a warning, which shows by default, if numbers change."""
    report = status()
    fixes = [catalogue.BY_ID[fix_id] for fix_id in report.ids(APPLIED, PENDING)]
    if not fixes:
        notices.say_once("nothing to patch", logging.INFO)
        return
    stack = ", ".join(f"{name} {version}" for name, version in report.packages.items() if version)
    line = f"patching {stack}: {', '.join(fix.id for fix in fixes)}."
    line += "".join(f" Note: {remark}." for remark in versions.caveats(report.packages))
    if any(fix.changes_numbers for fix in fixes):
        notices.say_once(f"{line} Losses and gradient norms can differ from an unpatched run's.")
    else:
        notices.say_once(line, logging.INFO)


def _stack() -> dict[str, str | None]:
    if not _recorded:
        _recorded.update(versions.installed())
    return {name: versions.loaded(name) or recorded for name, recorded in _recorded.items()}


def _watch(modules: Iterable[str]) -> None:
    for name in dict.fromkeys(modules):
        if sys.modules.get(name) is not None:
            importlib.import_module(name)  # waits for a thread that is still importing it
            _imported.add(name)
        elif name not in _watched:
            _watched.add(name)
            wrapt.register_post_import_hook(partial(_on_import, name), name)


def _on_import(name: str, module: object) -> None:
    importlib.import_module(name)
    with _lock:
        _imported.add(name)
        if _wanted:
            _settle()


def _obstacle(fix: Fix, stack: versions.Stack) -> tuple[str, str] | None:
    """The state and the reason of a fix that is not to be installed."""
    affected = fix.affected(stack)
    if affected is False:
        return NOT_NEEDED, ""
    if fix.id not in _wanted:
        return EXCLUDED, _excluded.get(fix.id, "not asked for")
    if affected is None:
        return NOT_NEEDED, "cannot tell from the version, so nothing is changed"
    if not fix.mends(stack):
        return FAILED, f"no patch is sound. {fix.advice}"
    if fix.id in _failed:
        return FAILED, _failed[fix.id]
    for required in (catalogue.BY_ID[fix_id] for fix_id in fix.requires):
        if required.affected(stack) is not False and (obstacle := _obstacle(required, stack)):
            return obstacle[0], f"it requires {required.id}"
    return None


def _status(fix: Fix, stack: versions.Stack) -> FixStatus:
    if obstacle := _obstacle(fix, stack):
        state, detail = obstacle
    elif fix.id not in standing.applied:
        state, detail = PENDING, f"until {fix.hooks[0].module} is imported"
    elif replaced := standing.displaced(fix.id):
        state, detail = DISPLACED, f"other code replaced {', '.join(replaced)}"
    elif reason := next((standing.aside[one] for one in (fix.id, *fix.requires) if one in standing.aside), ""):
        state, detail = EXCLUDED, f"stands aside: {reason}"
    else:
        state, detail = APPLIED, ""
    return FixStatus(fix.id, state, fix.affected(stack), detail)


def _settle() -> None:
    """Make the installed patches match the wanted fixes, for the modules that are imported so far."""
    stack = _stack()
    error = None
    while True:
        live = [fix for fix in catalogue.FIXES if not _obstacle(fix, stack)]
        hooks = list(dict.fromkeys(hook for fix in live for hook in fix.hooks if hook.module in _imported))
        if not set(_installed) <= set(hooks):
            _undo()
        failure = _install(hooks)
        if failure is None:
            break
        hook, cause = failure
        for fix in (fix for fix in live if hook in fix.hooks):
            _failed[fix.id] = f"rolled back: {type(cause).__name__}: {cause}"
            if fix.id in _strict:
                error = error or (f"{fix.id} could not be installed: {cause}", cause)
    standing.applied.clear()
    for fix in live:
        if fix.hooks[0] in _installed:
            standing.applied[fix.id] = [_installed[hook] for hook in fix.hooks if hook in _installed]
    for fix in catalogue.FIXES:
        state, detail = _obstacle(fix, stack) or ("", "")
        if detail and state != EXCLUDED:
            notices.say_once(f"{fix.id} is not applied: {detail}")
    if error:
        raise PatchError(error[0]) from error[1]


def _install(hooks: list[Hook]) -> tuple[Hook, Exception] | None:
    """Install the hooks that are missing, up to the first that fails."""
    for hook in hooks:
        if hook not in _installed:
            patcher = Patcher()
            try:
                hook.patch(patcher, sys.modules[hook.module])
            except Exception as cause:  # whatever it is, it must not break the user's import
                patcher.undo()
                return hook, cause
            _installed[hook] = patcher
    return None


def _undo() -> None:
    while _installed:
        _installed.popitem()[1].undo()


def _uninstall() -> None:
    _undo()
    for kept in (_failed, standing.applied, standing.aside):
        kept.clear()
