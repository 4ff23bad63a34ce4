"""apply, revert and status: which patches are wanted, and installing each once its module is imported."""

from __future__ import annotations

import importlib
import logging
import sys
from collections.abc import Iterable
from functools import partial

import wrapt

from compatfix.core import catalogue, declarations, versions
from compatfix.core.record import CHOICE, Fix, Hook
from compatfix.errors import PatchError
from compatfix.report import APPLIED, DISPLACED, EXCLUDED, FAILED, NOT_NEEDED, PENDING, FixStatus, Report
from compatfix.runtime import messages
from compatfix.runtime.patching import Patcher
from compatfix.runtime.state import Facts, process


def apply(only: Iterable[str] | None, exclude: Iterable[str] | None, strict: bool) -> Report:
    """See `compatfix.apply`."""
    declarations.validate()
    chosen = catalogue.with_requirements(catalogue.BY_ID if only is None else catalogue.ids(only))
    excluded = dict.fromkeys(catalogue.ids(exclude or (), invariants=True), "by exclude=")
    excluded |= catalogue.excluded_by_environment()
    _await(hook.module for fix in catalogue.FIXES for hook in fix.hooks)
    with process.lock:
        if not process.wanted:
            process.versions.clear()
        wanted = (process.wanted | chosen) - set(excluded)
        if wanted != process.wanted or (strict and process.failed):
            _uninstall()  # wrappers must nest in the catalogue's order, so a new choice starts afresh
        process.wanted = wanted
        process.excluded.update(excluded)
        process.silenced = (set() if only is None else process.silenced) | (set(excluded) - set(catalogue.BY_ID))
        if strict:
            process.strict.update(chosen)
        _settle()
        return status()


def apply_at_startup() -> None:
    """`apply()` for `compatfix run`. Launchers and workers come here too, so only a main process that trains speaks."""

    def announce_in_main_process(module: object) -> None:
        workers = sys.modules.get("multiprocessing")
        if process.wanted and (workers is None or workers.current_process().name == "MainProcess"):
            announce(status())

    apply(None, None, strict=False)
    wrapt.register_post_import_hook(announce_in_main_process, "transformers.modeling_utils")


def revert() -> None:
    """See `compatfix.revert`."""
    with process.lock:
        _uninstall()
        process.reset()


def status() -> Report:
    """See `compatfix.status`."""
    with process.lock:
        stack = _stack()
        both = ((process.running or process.latest).settled(), process.outside)
        changes = tuple(change for facts in both for change in facts.acted.values() if change)
        warnings = tuple(warning for facts in both for warning in facts.alarms)
        fixes = tuple(_status(fix, stack, both[0]) for fix in catalogue.FIXES)
        return Report(stack, fixes, both[0].plan, changes, warnings, both[0].resume)


def announce(report: Report) -> None:
    """Log the one line that says compatfix is on; as a warning, which shows by default, if numbers can change."""
    fixes = [catalogue.BY_ID[fix_id] for fix_id in report.ids(APPLIED, PENDING)]
    if not fixes:
        messages.say_once("nothing to patch", logging.INFO, in_process=True)
        return
    named = (f"{name} {version}" for name, version in report.packages.items() if version and name in versions.CORE[:2])
    line = f"patching {', '.join(named)}: {len(fixes)} fix{'es' * (len(fixes) > 1)}. compatfix.status() lists them."
    remarks = "".join(f" Note: {remark}." for remark in versions.caveats(report.packages))
    level = logging.WARNING if any(fix.changes_numbers for fix in fixes) else logging.INFO
    messages.say_once(line + remarks, level, in_process=True)


def _stack() -> dict[str, str | None]:
    if not process.versions:
        process.versions.update(versions.installed())
    return {name: versions.loaded(name) or recorded for name, recorded in process.versions.items()}


def _await(modules: Iterable[str]) -> None:
    for name in dict.fromkeys(modules):
        if sys.modules.get(name) is not None:
            importlib.import_module(name)  # waits for a thread that is still importing it
            process.imported.add(name)
        elif name not in process.awaited:
            process.awaited.add(name)
            wrapt.register_post_import_hook(partial(_on_import, name), name)


def _on_import(name: str, module: object) -> None:
    importlib.import_module(name)
    with process.lock:
        process.imported.add(name)
        if process.wanted:
            _settle(process.live.get(name, []) if _stack() == process.settled_for else None)


def _obstacle(fix: Fix, stack: versions.Stack) -> tuple[str, str] | None:
    """The state and the reason of a fix that is not to be installed."""
    affected = fix.affected(stack)
    if affected is False:
        return NOT_NEEDED, ""
    if fix.kind == CHOICE:
        return EXCLUDED, "debatable behaviour, which apply() leaves alone"
    if fix.id not in process.wanted:
        return EXCLUDED, process.excluded.get(fix.id, "not asked for")
    if affected is None:
        return NOT_NEEDED, "cannot tell from the version, so nothing is changed"
    if not fix.mends(stack):
        return FAILED, f"no safe patch exists. {fix.advice}"
    if fix.id in process.failed:
        return FAILED, process.failed[fix.id]
    for required in (catalogue.BY_ID[fix_id] for fix_id in fix.requires):
        if required.affected(stack) is not False and (obstacle := _obstacle(required, stack)):
            return obstacle[0], f"it requires {required.id}"
    return None


def _status(fix: Fix, stack: versions.Stack, run: Facts) -> FixStatus:
    aside = {**process.outside.aside, **run.aside}
    if obstacle := _obstacle(fix, stack):
        state, detail = obstacle
    elif fix.id not in process.applied:
        state, detail = PENDING, f"until {fix.hooks[0].module} is imported"
    elif replaced := process.displaced(fix.id):
        state, detail = DISPLACED, f"other code replaced {', '.join(replaced)}"
    elif reason := next((aside[one] for one in (fix.id, *fix.requires) if one in aside), ""):
        state, detail = EXCLUDED, f"not applied: {reason}"
    else:
        state, detail = APPLIED, run.acted.get(fix.id) or process.outside.acted.get(fix.id, "")
    return FixStatus(fix.id, state, fix.affected(stack), detail)


def _settle(live: list[Fix] | None = None) -> None:
    """Make the installed patches match the wanted fixes, for the modules that are imported so far.

    An import that changes no version needs no new choice: `live` are then the chosen fixes that waited for it.
    """
    error = None
    while True:
        if live is None:
            live = _choose()
            process.applied.clear()
            if not set(process.installed) <= set(_due(live)):
                _undo()
        failure = _install(_due(live))
        if failure is None:
            break
        hook, cause = failure
        for fix in (fix for fix in live if hook in fix.hooks):
            process.failed[fix.id] = f"rolled back: {type(cause).__name__}: {cause}"
            if fix.id in process.strict:
                error = error or (f"{fix.id} could not be installed: {cause}", cause)
        live = None
    for fix in live:
        if fix.hooks[0] in process.installed:
            process.applied[fix.id] = [process.installed[hook] for hook in fix.hooks if hook in process.installed]
    if error:
        raise PatchError(error[0]) from error[1]


def _due(fixes: list[Fix]) -> list[Hook]:
    return [hook for fix in fixes for hook in fix.hooks if hook.module in process.imported]


def _choose() -> list[Fix]:
    """The fixes to install. Of one that is wanted and cannot be, the user is told."""
    process.settled_for, process.live, chosen = _stack(), {}, []
    for fix in catalogue.FIXES:
        state, detail = _obstacle(fix, process.settled_for) or ("", "")
        if not state:
            chosen.append(fix)
            for module in {hook.module for hook in fix.hooks}:
                process.live.setdefault(module, []).append(chosen[-1])
        elif detail and state != EXCLUDED:
            messages.say_once(f"{fix.id} is not applied: {detail}", in_process=True)
    return chosen


def _install(hooks: list[Hook]) -> tuple[Hook, Exception] | None:
    """Install the hooks that are missing, up to the first that fails."""
    for hook in hooks:
        if hook not in process.installed:
            patcher = Patcher()
            try:
                hook.patch(patcher, sys.modules[hook.module])
            except Exception as cause:  # whatever it is, it must not break the user's import
                patcher.undo()
                return hook, cause
            process.installed[hook] = patcher
    return None


def _undo() -> None:
    while process.installed:
        process.installed.popitem()[1].undo()


def _uninstall() -> None:
    _undo()
    for kept in (process.failed, process.applied, process.latest.aside, process.outside.aside):
        kept.clear()
