"""The answer about some code, for a person and for a program."""

from __future__ import annotations

from typing import Any

from compatfix.doctor.scripts.blockers import Blocker, Findings
from compatfix.doctor.scripts.code import Code
from compatfix.doctor.terminal import printable, show


def _place(one: Blocker) -> str:
    return f"{one.file}{f', cell {one.cell}' if one.cell else ''}:{one.line}"


def as_json(code: Code, findings: Findings) -> dict[str, Any]:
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
            "since": f"{one.row.package} {one.row.since}",
            "fix": one.row.fix_id,
        }
        for one in findings.blockers
    ]
    return {"blockers": entries, "unread": list(map(printable, code.unread))}


def as_text(code: Code, findings: Findings, remarks: list[str]) -> None:
    """What `apply()` does not restore comes first."""
    blockers = findings.blockers
    sections = {
        "Must be changed: apply() does NOT restore these": ([one for one in blockers if not one.mended], "red"),
        "Gone here, and restored by apply()": ([one for one in blockers if one.mended], ""),
    }
    for remark in remarks:
        show(f"Note: {remark}.", colour="yellow")
    print()
    show(_summary(code, blockers), colour="bold")
    for title, (members, colour) in sections.items():
        if members:
            print()
            show(title, colour="bold")
        for one in members:
            row = one.row
            show(f"{_place(one)}: {row.name}, since {row.package} {row.since}. Today: {row.instead}.", 2, colour, 4)


def _summary(code: Code, blockers: list[Blocker]) -> str:
    files = f"{len(code.by_file)} file{'s' * (len(code.by_file) > 1)}"
    if not blockers:
        return f"Nothing in the {files} that doctor read is known to be gone from this stack."
    if left := sum(not one.mended for one in blockers):
        return f"{len(blockers)} found in {files}. Change {left}; apply() restores {len(blockers) - left}."
    return f"{len(blockers)} found in {files}, and apply() restores all: use `compatfix run`."


def remarks(code: Code, findings: Findings) -> list[str]:
    """What the answer leaves out or assumes."""
    found = [f"not checked: {reason}" for reason in code.unread]
    if not findings.imported:
        found.append("the code imports none of transformers, accelerate, PEFT and TRL")
    if findings.assumed:
        found.append(f"no one version of {', '.join(findings.assumed)} is given, so the newest that fits is assumed")
    if findings.guarded:
        places = ", ".join(f"{one.name} ({_place(one)})" for one in findings.guarded)
        found.append(f"gone too, but behind a `try` or a test of the release: {places}")
    return found
