"""The answer about some code, for a person and for a program."""

from __future__ import annotations

from typing import Any

from compatfix.core.tensors import listed
from compatfix.core.terminal import printable, show
from compatfix.legacy.lookup import Vanished
from compatfix.source.blockers import Blocker, Findings

_SHOWN, _NOTES = 5, 2  # of the blockers and of the unread files, so that the answer fits on a screen


def _place(blocker: Blocker) -> str:
    return f"{blocker.file}{f', cell {blocker.cell}' if blocker.cell else ''}:{blocker.line}"


def as_json(findings: Findings) -> dict[str, Any]:
    """The keys that code adds."""
    entries = [
        {
            "name": blocker.name,
            "file": blocker.file,
            "line": blocker.line,
            "mended": blocker.mended,
            "instead": blocker.row.instead,
            "cell": blocker.cell,
            "qualified": blocker.row.name,
            "since": f"{blocker.row.package} {blocker.row.since}" if blocker.row.since else None,
            "fix": blocker.row.fix_id,
        }
        for blocker in findings.blockers
    ]
    return {"blockers": entries, "unread": list(map(printable, findings.code.unread)), "unseen": _unseen(findings)}


def as_text(findings: Findings, remarks: list[str], everything: bool) -> None:
    """The answer comes first, and then what `apply()` does not restore."""
    show(_summary(findings), colour="bold")
    left, restored = (
        _grouped([blocker for blocker in findings.blockers if blocker.mended == wanted]) for wanted in (False, True)
    )
    if left:
        show("apply() does NOT restore these, so change the code:")
        _list(left, "red", everything)
    if restored and not everything and len(left) + len(restored) > _SHOWN:
        names = list(dict.fromkeys(uses[0].name for uses in restored))
        show(f"apply() restores {listed(names, _SHOWN)}. --all lists each use.", hanging=2)
    elif restored:
        show("apply() restores these:")
        _list(restored, "", everything)
    for remark in remarks:
        show(f"Note: {remark}.", colour="yellow", hanging=2)
    if findings.code.by_file:
        show(f"Doctor does not run the code. It cannot see {'; '.join(_unseen(findings))}.", hanging=2)


def _grouped(blockers: list[Blocker]) -> list[list[Blocker]]:
    """The uses of each name."""
    uses: dict[Vanished, list[Blocker]] = {}
    for blocker in blockers:
        uses.setdefault(blocker.row._replace(alias=""), []).append(blocker)
    return list(uses.values())


def _list(groups: list[list[Blocker]], colour: str, everything: bool) -> None:
    for uses in groups if everything else groups[:_SHOWN]:
        row, places = uses[0].row, [_place(use) for use in uses]
        when = (
            f"was removed or changed in {row.package} {row.since}"
            if row.since
            else f"is not in the installed {row.package}"
        )
        where = listed(places, len(places) if everything else 1)
        show(f"{where}: {row.name} {when}. Today: {row.instead}.", 2, colour, 2)
    if len(groups) > _SHOWN and not everything:
        show(f"--all lists {len(groups) - _SHOWN} more.", 2)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _summary(findings: Findings) -> str:
    files = _counted(len(findings.code.by_file), "file")
    if not findings.code.by_file:
        return "Doctor could not read the code."
    if left := sum(not blocker.mended for blocker in findings.blockers):
        return f"The code needs a change in {_counted(left, 'place')}, even with apply(). Doctor read {files}."
    if findings.blockers:
        return f"No known blocker in {files}, if you use `compatfix run` or call apply() before the imports."
    return f"No known blocker in {files}."


def _unseen(findings: Findings) -> list[str]:
    unseen = [
        "changes in what a call returns or computes, unless you add --from VERSION",
        "attributes of objects whose class it cannot infer",
    ]
    if findings.layers:
        unseen.append(f"whether {listed(findings.layers, 2)} can still be called as this code does")
    if findings.absent:
        unseen.append(f"rarely used names of {', '.join(findings.absent)}, as that release is not installed here")
    return [*unseen, "removed classes of single architectures"]


def remarks(findings: Findings, everything: bool) -> list[str]:
    """What the answer leaves out or assumes."""
    unread = list(dict.fromkeys(findings.code.unread))
    found = [f"doctor skipped {reason}" for reason in (unread if everything else unread[:_NOTES])]
    if len(found) < len(unread):
        found.append(f"doctor skipped {len(unread) - len(found)} more, which --all lists")
    if findings.code.by_file and not findings.imported:
        found.append("the code imports none of transformers, accelerate, PEFT and TRL")
    if findings.assumed:
        found.append(f"doctor assumes the newest {', '.join(findings.assumed)} that fits, as no exact version is given")
    if findings.guarded:
        places = [f"{one.name} ({_place(one)})" for one in findings.guarded]
        shown = listed(places, len(places) if everything else 1)
        found.append(f"a `try` or a version check guards these removed names: {shown}")
    return found
