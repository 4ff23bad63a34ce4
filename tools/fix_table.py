"""Writes docs/fixes.md from the records: python -m tools.fix_table"""

from __future__ import annotations

import json
from pathlib import Path

from compatfix.core import catalogue
from compatfix.core.fix import CHOICE, CLASH, FAULT, NEW_CODE, OLD_CODE, SERVICE, SEVERITIES, Fix

PAGE = Path(__file__).parents[1] / "docs" / "fixes.md"
_SECTIONS = {
    FAULT: "Bugs",
    CLASH: "Packages that conflict",
    OLD_CODE: "Code written for an earlier release",
    NEW_CODE: "Code written for a later release",
    SERVICE: "What compatfix adds to every run",
    CHOICE: "Debatable behaviour, which doctor reports and `apply()` leaves alone",
}


def _row(fix: Fix) -> str:
    remedy = " ".join(filter(None, [fix.remedy, fix.advice, *(f"Requires `{one}`." for one in fix.requires)]))
    fault = f"{fix.summary} Only if {fix.only_if}." if fix.only_if else fix.summary
    cells = [f"[`{fix.id}`]({fix.upstream})", fix.severity, fix.releases(), fault, remedy]
    return f"| {' | '.join(cells)} |"


def text() -> str:
    """The page."""
    fixes = sorted(catalogue.records().values(), key=lambda fix: list(SEVERITIES).index(fix.severity))
    lines = ["# The fixes", "", "<!-- Written by `python -m tools.fix_table`. -->", ""]
    lines += ["`compatfix explain FIX_ID` prints a fix in full, with the error text. Each id links to upstream."]
    for kind, title in _SECTIONS.items():
        lines += ["", f"## {title}", "", "| id | severity | releases | bug | with `apply()` |", "| --- " * 5 + "|"]
        lines += [_row(fix) for fix in fixes if fix.kind == kind]
    lines += ["", "## Severities", "", "| severity | what is lost |", "| --- | --- |"]
    lines += [f"| {name} | {meaning} |" for name, meaning in SEVERITIES.items()]
    lines += [
        "",
        "## Tested only on substitute hardware",
        "",
        "These ran on the real libraries, but not on a GPU or TPU.",
        "",
    ]
    lines += ["| id | substitute |", "| --- | --- |"]
    lines += [f"| `{fix.id}` | {fix.stand_in} |" for fix in fixes if fix.stand_in]
    return "\n".join(lines) + "\n"


def index() -> str:
    """What `apply()` reads in place of the records, with a line for each fix."""
    lines = (
        f"{json.dumps(catalogue.PLACES[fix.id])}: {json.dumps(catalogue.entry(fix))}"
        for fix in catalogue.records().values()
    )
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    Path(catalogue.INDEX_FILE).write_text(index())
    PAGE.write_text(text())
