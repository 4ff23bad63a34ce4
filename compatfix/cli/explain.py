"""`compatfix explain FIX_ID`: one record in full."""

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
    parser.add_argument("fix_id", metavar="FIX_ID", help="an id that doctor printed")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    """Print the record."""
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
