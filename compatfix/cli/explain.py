"""`compatfix explain FIX_ID`: one record in full, or what has become of a name."""

from __future__ import annotations

import argparse
from typing import Any

from compatfix.core import catalogue, versions
from compatfix.core.record import SEVERITIES
from compatfix.doctor.terminal import show

_HERE = {True: "affected", False: "not affected", None: "cannot tell"}


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser("explain", help="print one fix in full")
    parser.add_argument(
        "fix_id", metavar="FIX_ID", help="an id that doctor printed, or a name or keyword that has vanished"
    )
    parser.set_defaults(main=main)


def _explain_name(text: str) -> bool:
    """Print the rows for a path such as `transformers.AdamW`, or for a bare name or keyword; if there are any."""
    from compatfix.legacy import lookup

    rows = [row for row in lookup.everything() if f".{row.name}".endswith((f".{text}", f"({text}=)"))]
    for row in rows:
        show(row.name, colour="bold")
        fate = "restores it" if row.restored else "does NOT restore it"
        show(f"Changed in {row.package} {row.since}. apply() {fate} ({row.fix_id}). Today: {row.instead}.", indent=2)
    return bool(rows)


def main(options: argparse.Namespace) -> int:
    """Print the record."""
    if options.fix_id not in catalogue.BY_ID and _explain_name(options.fix_id):
        return 0
    fix = catalogue.find(options.fix_id)
    show(fix.id, colour="bold")
    show(fix.summary)
    sections = {
        "Severity": f"{fix.severity}: {SEVERITIES[fix.severity]}.",
        "Only if": fix.only_if and f"{fix.only_if}.",
        "Symptom": fix.symptom,
        "Affected releases": fix.releases(),
        "This environment": _HERE[fix.affected(versions.installed())],
        "What apply() does": f"{fix.remedy} {fix.advice}",
        "Requires": ", ".join(fix.requires),
        "Shown only on a stand-in": fix.stand_in,
        "Upstream": fix.upstream,
    }
    for title, text in sections.items():
        if text:
            print()
            show(title, colour="bold")
            show(text, indent=2)
    return 0
