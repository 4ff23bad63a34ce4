"""apply, revert and status: which patches are wanted, and installing each once its module is imported."""

from __future__ import annotations

import importlib
import logging
import os
import sys
from collections.abc import Iterable
from functools import cache, partial

import wrapt

from compatfix.core import catalogue, declarations, messages, order, settings, versions
from compatfix.core.fix import CHOICE, Fix, Hook
from compatfix.core.patching import Patcher
from compatfix.core.state import Facts, process
from compatfix.errors import PatchError
from compatfix.report import APPLIED, DISPLACED, EXCLUDED, FAILED, NOT_NEEDED, PENDING, FixStatus, Report

_RECORD = "run-record"  # which a run that is made only to be recorded keeps


def apply(choice: settings.Choice, is_implicit: bool = False) -> None:
    """See `compatfix.apply`. An implicit choice, which a process starts with, gives way to its own."""
    declarations.validate()
    chosen = catalogue.with_requirements(catalogue.INDEX if choice.only is None else choice.only)
    _await(hook.module for fix in catalogue.INDEX.values() for hook in fix.hooks)
    with process.lock:
        if not process.wanted:
            process.versions.clear()
            _assume_events()
        earlier = process.wanted & {_RECORD} if process.is_implicit and declarations.SCRATCH in os.environ else set()
        wanted = ((earlier if process.is_implicit else process.wanted) | chosen) - choice.excluded.keys()
        if wanted != process.wanted or (choice.strict and process.failed):
            _uninstall()  # closures must nest in their order, so a new choice starts afresh
        process.strict = set() if process.is_implicit else process.strict
        process.wanted, process.is_implicit = wanted, is_implicit
        process.excluded.update(choice.excluded)
        silenced = choice.excluded.keys() - catalogue.INDEX.keys()
        process.silenced = (set() if choice.only is None else process.silenced) | silenced
        if choice.strict:
            process.strict.update(chosen)
        left_out = {
            name: process.excluded[name]
            for name in (catalogue.INDEX.keys() - wanted | process.silenced) & process.excluded.keys()
        }
        only = None if wanted | left_out.keys() >= catalogue.INDEX.keys() else sorted(wanted)
        settings.pass_on(settings.Choice(only, left_out, bool(process.strict)) if wanted else None)
        _settle()


def revert() -> None:
    """See `compatfix.revert`."""
    with process.lock:
        _uninstall()
        process.reset()
        settings.pass_on(None)


def status() -> Report:
    """See `compatfix.status`."""
    with process.lock:
        stack = _stack()
        both = ((process.running or process.latest).settled(), process.outside)
        changes = tuple(change for facts in both for change in facts.acted.values() if change)
        warnings = tuple(warning for facts in both for warning in facts.alarms)
        fixes = tuple(_status(catalogue.INDEX[fix_id], stack, both[0]) for fix_id in sorted(catalogue.INDEX))
        return Report(stack, fixes, both[0].plan, changes, warnings, both[0].resume)


def announce(report: Report) -> None:
    """Log the one line that says compatfix is on; as a warning, which shows by default, if numbers can change."""
    fixes = [catalogue.INDEX[fix_id] for fix_id in report.ids(APPLIED, PENDING)]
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
            process.happened.add(name)
        elif name not in process.awaited:
            process.awaited.add(name)
            wrapt.register_post_import_hook(partial(_on_import, name), name)


def _on_import(name: str, module: object) -> None:
    importlib.import_module(name)
    _happen(name)


def _happen(event: str) -> None:
    with process.lock:
        process.happened.add(event)
        if process.wanted and _stack() != process.settled_for:
            _settle()
        elif event in process.waiting:
            _settle(process.waiting[event])


def _assume_events() -> None:
    """In a module that was imported before `apply()`, any event may have passed unseen."""
    events = {event for fix in catalogue.INDEX.values() for hook in fix.hooks for event in hook.events}
    process.happened |= {event for event in events if event.partition(":")[0] in process.happened}


@cache
def _watching(event: str) -> Hook:
    """The hook that waits for the first call of a function, or for a class from outside that is derived from one."""
    module_name, _, path = event.partition(":")
    holder, _, name = path.rpartition(".")

    def patch(patcher: Patcher, module: object) -> None:
        def called(stock: object, /, *args: object, **kwargs: object) -> object:
            _happen(event)
            patcher.undo()
            return proxy(*args, **kwargs)  # again, with the stages that have just been added

        def derived(cls: type) -> None:
            if not cls.__module__.startswith("transformers."):
                _happen(event)

        owner = getattr(module, holder) if holder else module
        if isinstance(getattr(owner, name), type):
            patcher.on_subclass(getattr(owner, name), derived)
        else:
            proxy = patcher.wrap(owner, name, called, imported_in=() if holder else (module_name.partition(".")[0],))

    return Hook(module_name, patch, order.WAKING, (module_name,))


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
    for required in (catalogue.INDEX[fix_id] for fix_id in fix.requires):
        if required.affected(stack) is not False and (obstacle := _obstacle(required, stack)):
            return obstacle[0], f"it requires {required.id}"
    return None


def _status(fix: Fix, stack: versions.Stack, run: Facts) -> FixStatus:
    aside = {**process.outside.aside, **run.aside}
    if obstacle := _obstacle(fix, stack):
        state, detail = obstacle
    elif fix.hooks[0].module not in process.happened:  # from then on it is in time for any call that concerns it
        state, detail = PENDING, f"until {fix.hooks[0].module} is imported"
    elif replaced := process.displaced(fix.id):
        state, detail = DISPLACED, f"other code replaced {', '.join(replaced)}"
    elif reason := next((aside[one] for one in (fix.id, *fix.requires) if one in aside), ""):
        state, detail = EXCLUDED, f"not applied: {reason}"
    else:
        state, detail = APPLIED, run.acted.get(fix.id) or process.outside.acted.get(fix.id, "")
    if fix.id == "watch" and state in (APPLIED, PENDING) and not process.has_watched:
        detail = "it has seen no loop of Trainer or Accelerate"
    return FixStatus(
        fix.id, state, fix.affected(stack), detail, fix.id in process.proofs, process.proofs.get(fix.id, "")
    )


def _is_due(hook: Hook) -> bool:
    return hook.module in process.happened and (not hook.events or not process.happened.isdisjoint(hook.events))


def _settle(concerned: Iterable[str] | None = None) -> None:
    """Make the installed patches match what has happened so far: for some fixes, or for a new choice of them."""
    error = None
    while failure := next(filter(None, map(_install, _choose() if concerned is None else concerned)), None):
        fix_ids, cause = failure
        process.failed.update(dict.fromkeys(fix_ids, f"rolled back: {type(cause).__name__}: {cause}"))
        if strict := process.strict.intersection(fix_ids):
            error = error or (f"{min(strict)} could not be installed: {cause}", cause)
        concerned = None
    for hook in [hook for hook, patcher in process.installed.items() if not patcher.users]:
        process.installed.pop(hook).undo()
    if error:
        raise PatchError(error[0]) from error[1]


def _due_of(fix_id: str) -> list[Hook]:
    """Its module is imported only once one of its own hooks is due."""
    reached = [hook for hook in catalogue.INDEX[fix_id].hooks if hook.module in process.happened]
    events = {event for hook in reached if not _is_due(hook) for event in hook.events if ":" in event}
    own = catalogue.load(fix_id).hooks if any(map(_is_due, reached)) else ()
    return list(filter(_is_due, (*map(_watching, sorted(events)), *own)))


def _choose() -> list[str]:
    """The fixes to install. Of one that is wanted and cannot be, the user is told."""
    process.settled_for, process.waiting, process.applied, process.watchers = _stack(), {}, {}, {}
    chosen = []
    for patcher in process.installed.values():
        patcher.users.clear()
    for fix in catalogue.INDEX.values():
        state, detail = _obstacle(fix, process.settled_for) or ("", "")
        if not state:
            chosen.append(fix.id)
            for event in {event for hook in fix.hooks for event in (hook.module, *hook.events)}:
                process.waiting.setdefault(event, []).append(fix.id)
        elif detail and state != EXCLUDED and fix.id not in process.off:
            messages.say_once(f"{fix.id} is not applied: {detail}", in_process=True)
    return chosen


def _install(fix_id: str) -> tuple[list[str], Exception] | None:
    """Install those of its hooks that are due and missing. Gives the fixes and the error of one that fails."""
    for watcher in process.watchers.pop(fix_id, ()):
        watcher.users.discard(fix_id)
    process.applied.pop(fix_id, None)
    for hook in () if fix_id in process.off else _due_of(fix_id):
        is_new, is_own = hook not in process.installed, hook.name != order.WAKING
        patcher = process.installed[hook] = Patcher(hook.name or fix_id) if is_new else process.installed[hook]
        patcher.users.add(fix_id)
        patcher.fix_ids.update([fix_id] * is_own)
        (process.applied if is_own else process.watchers).setdefault(fix_id, []).append(patcher)
        try:
            if is_new:
                hook.patch(patcher, sys.modules[hook.module])
        except Exception as cause:  # whatever it is, it must not break the user's import
            process.installed.pop(hook).undo()
            return sorted(patcher.users), cause
    return None


def _uninstall() -> None:
    while process.installed:
        process.installed.popitem()[1].undo()
    for kept in (
        process.failed,
        process.off,
        process.applied,
        process.waiting,
        process.latest.aside,
        process.outside.aside,
    ):
        kept.clear()
