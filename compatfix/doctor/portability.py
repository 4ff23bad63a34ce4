"""Whether a saved folder loads as the same model on a stack, in words."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from compatfix.core.releases import RELEASES
from compatfix.core.terminal import show
from compatfix.core.versions import Span, Stack, Unpinned
from compatfix.doctor import crossing
from compatfix.errors import CompatfixError
from compatfix.files.formats import configs, differences, portability
from compatfix.files.formats.folder import FAILS, SAME, Change, Conflict, Folder, brief

_OLDEST_READERS = {"transformers": "4.46.0", "peft": "0.13.0"}  # that the older spellings are written for
_SHOWN = 6
_MODULES = (
    "modules.json was not checked: an earlier sentence-transformers may be unable to import the classes that it names."
)


class Answer(NamedTuple):
    """`where` names the releases that were asked about, and each of `problems` and `unchecked` is a sentence."""

    where: str
    problems: list[str]
    fails: bool
    is_certain: bool
    can_be_repaired: bool
    unchecked: tuple[str, ...] = ()


def edit(change: Change) -> str:
    """What `repair` does."""
    if not change.key:
        return f"{change.file}: write {change.value}"
    return f"{change.file}: " + (
        f"remove {change.key}" if change.is_removal else f"set {change.key} to {brief(change.value)}"
    )


def _problem(change: Change) -> str:
    if not change.key:
        return f"{change.file} is missing. It must hold {change.value}."
    if change.obstacle:
        return f"{change.file}: {change.key} is {brief(change.value)}, and {change.obstacle}."
    if change.is_removal:
        return f"{change.file}: loading fails on {change.key}, which is {brief(change.instead)}."
    return f"{change.file}: {change.key} should be {brief(change.value)}, and would be {brief(change.instead)}."


def _disagreement(conflict: Conflict) -> str:
    old, new = brief(conflict.old_value), brief(conflict.new_value)
    return f"{conflict.file}: {conflict.old_key} is {old}, but {conflict.new_key} says {new}."


def unrepairable(folder: Folder) -> list[str]:
    """What no spelling can give an earlier release, and what only the user can decide."""
    conflicts = [
        f"{_disagreement(conflict)} Delete the one that you do not mean."
        for conflict in folder.conflicts
        if not conflict.everywhere
    ]
    return [*(_problem(change) for change in folder.changes if change.obstacle), *conflicts]


def _is_another_release(path: Path, stack: Stack) -> bool:
    """Whether the stack's transformers cannot be the one that saved the folder."""
    given, saved = stack.get("transformers"), None
    with suppress(CompatfixError):
        saved = (Folder.at(path).json(configs.FILE) or {}).get("transformers_version")
    possible = given.candidates if isinstance(given, Unpinned) else given and (given,)
    return bool(possible and isinstance(saved, str) and saved not in possible)


def is_asked(path: Path, was_trained: bool, stack: Stack) -> bool:
    """Of a folder that Trainer wrote, only if the versions of another machine were given."""
    return portability.holds_a_model(path) and (not was_trained or _is_another_release(path, stack))


def _readers(stack: Stack) -> dict[str, str | Unpinned]:
    """Of a package that the stack does not name, the oldest release that is written for."""
    return {package: stack.get(package) or oldest for package, oldest in _OLDEST_READERS.items()}


def answer(path: Path, stack: Stack) -> Answer:
    """For unpatched releases."""
    folder, readers = portability.examine(path), _readers(stack)
    if stack.get("transformers") and not stack.get("peft"):  # then it is not known to be an old one
        readers["peft"] = RELEASES["peft"][-1]
    needed = {
        at: Span(fixed=one.since).covers(readers[one.package])
        for at, one in enumerate(folder.changes)
        if one.effect != SAME
    }
    changes = [folder.changes[at] for at, verdict in needed.items() if verdict is not False]
    conflicts = [
        conflict
        for conflict in folder.conflicts
        if not conflict.everywhere and Span(fixed=conflict.since).covers(readers["transformers"]) is not False
    ]
    computed = differences.on(folder.json(configs.FILE) or {}, readers["transformers"])
    across = crossing.between(folder, readers["transformers"])
    problems = [*map(_problem, changes), *map(_disagreement, conflicts), *computed, *across.problems]
    named = [
        f"{name} {getattr(one, 'description', one)}"
        for name, one in readers.items()
        if name == "transformers" or any(each.package == name for each in changes)
    ]
    is_certain = True in needed.values() or not any(isinstance(reader, Unpinned) for reader in readers.values())
    repairable = any(not change.obstacle for change in changes)
    fails = across.fails or any(change.effect == FAILS for change in changes)
    unchecked = (*across.unchecked, *[_MODULES] * bool(folder.find("modules.json")))
    return Answer(" with ".join(named), problems, fails, is_certain, repairable, unchecked)


def verdict(found: Answer) -> str:
    """What the folder does there."""
    if not found.problems:
        return "cannot tell whether it loads as the same model" if found.unchecked else "loads as the same model"
    if not found.is_certain:
        return "may not load as the same model"
    return "does not load" if found.fails else "loads as a different model"


def as_text(found: Answer, path: str, everything: bool) -> None:
    """Its first line is the answer."""
    if not found.problems and found.unchecked:
        first = f"Cannot tell: no difference is known on {found.where}, but not everything was checked."
        return show(" ".join([first, *found.unchecked]), colour="yellow")
    if not found.problems:
        return show(f"Yes: this folder loads as the same model on {found.where}.", colour="green")
    unsure = f"Perhaps not: some releases of {found.where} do not load this folder as the same model."
    show(f"No: this folder {verdict(found)} on {found.where}." if found.is_certain else unsure, colour="red")
    for line in found.problems if everything else found.problems[:_SHOWN]:
        show(line, 2, hanging=2)
    if len(found.problems) > _SHOWN and not everything:
        show(f"--all lists {len(found.problems) - _SHOWN} more.", 2)
    for line in found.unchecked:
        show(line, 2, hanging=2)
    if found.can_be_repaired:
        show(f"To fix it, run `compatfix repair {path}`, or call compatfix.apply() where it is loaded.")
    return None


def as_json(found: Answer) -> dict[str, object]:
    """For --json."""
    loading = {
        "same_model": False if found.problems else None if found.unchecked else True,
        "on": found.where,
        "problems": found.problems,
    }
    return {"loading": {**loading, "unchecked": list(found.unchecked)}}
