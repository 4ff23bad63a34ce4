"""The answer about some code, for a person and for a program."""

from __future__ import annotations

from typing import Any

from compatfix.doctor.scripts.blockers import Blocker, Findings
from compatfix.doctor.terminal import printable, show


def _place(one: Blocker) -> str:
    return f"{one.file}{f', cell {one.cell}' if one.cell else ''}:{one.line}"


def as_json(findings: Findings) -> dict[str, Any]:
    """The keys that code adds."""
    entries = [
        {
            "name": one.name,
            "file": one.file,
            "line": one.line,
            "mended": one.mended,
            "instead": one.row.instead,
            "cell": one.cell,
            "qualified": one.row.name,
            "since": f"{one.row.package} {one.row.since}" if one.row.since else None,
            "fix": one.row.fix_id,
        }
        for one in findings.blockers
    ]
    return {"blockers": entries, "unread": list(map(printable, findings.code.unread)), "unseen": _unseen(findings)}


def as_text(findings: Findings, remarks: list[str]) -> None:
    """What `apply()` does not restore comes first."""
    blockers = findings.blockers
    sections = {
        "Must be changed: apply() does NOT restore these": ([one for one in blockers if not one.mended], "red"),
        "Gone here, and restored by apply()": ([one for one in blockers if one.mended], ""),
    }
    for remark in remarks:
        show(f"Note: {remark}.", colour="yellow")
    print()
    show(_summary(findings), colour="bold")
    for title, (members, colour) in sections.items():
        if members:
            print()
            show(title, colour="bold")
        for one in members:
            row = one.row
            when = f"since {row.package} {row.since}" if row.since else f"not in this release of {row.package}"
            show(f"{_place(one)}: {row.name}, {when}. Today: {row.instead}.", 2, colour, 4)
    print()
    show(f"Doctor runs none of the code. It cannot see {'; '.join(_unseen(findings))}.")


def _summary(findings: Findings) -> str:
    blockers, count = findings.blockers, len(findings.code.by_file)
    files = f"{count} file{'s' * (count != 1)}"
    if left := sum(not one.mended for one in blockers):
        return f"{len(blockers)} found in {files}. Change {left}; apply() restores {len(blockers) - left}."
    if blockers:
        return f"No known blocker in {files} under `compatfix run`, which restores the {len(blockers)} below."
    return f"No known blocker in {files}."


def _unseen(findings: Findings) -> list[str]:
    unseen = ["what a call returns, or a change in what it computes", "members of objects whose class it cannot tell"]
    if findings.layers:
        unseen.append(f"whether upstream's {', '.join(findings.layers)} can still be called as this code does")
    if findings.absent:
        unseen.append(f"rarely used names of {', '.join(findings.absent)}, as that release is not installed here")
    return [*unseen, "removed classes of single architectures that are imported from the top of a package"]


def remarks(findings: Findings) -> list[str]:
    """What the answer leaves out or assumes."""
    found = [f"not checked: {reason}" for reason in findings.code.unread]
    if findings.code.by_file and not findings.imported:
        found.append("the code imports none of transformers, accelerate, PEFT and TRL")
    if findings.assumed:
        found.append(f"no one version of {', '.join(findings.assumed)} is given, so the newest that fits is assumed")
    if findings.guarded:
        places = ", ".join(f"{one.name} ({_place(one)})" for one in findings.guarded)
        found.append(f"gone too, but behind a `try` or a test of the release: {places}")
    return found
