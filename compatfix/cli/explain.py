"""`compatfix explain`: one record in full, or the records and vanished names that an error or an argument is about."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING, Any

from compatfix.core import catalogue
from compatfix.core.fix import SEVERITIES, Fix
from compatfix.core.invariants import INVARIANTS
from compatfix.core.terminal import show
from compatfix.errors import CompatfixError

if TYPE_CHECKING:
    from compatfix.legacy.lookup import Vanished

_HERE = {True: "affected", False: "not affected", None: "cannot tell"}


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser("explain", help="explain a fix, an error message or an argument")
    parser.add_argument(
        "words",
        nargs="+",
        metavar="TEXT",
        help="a fix's id, a training check's name, a pasted error message (- is standard input), or an argument's name",
    )
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    """Print what the text is about."""
    text = " ".join(options.words).strip()
    if text.lower() in catalogue.INDEX:
        _show_record(catalogue.load(text.lower()))
        return 0
    if (name := text.lower().replace("_", "-").removesuffix(":")) in INVARIANTS:
        show(name, colour="bold")
        show(f"This check runs in the first steps of training, and warns of this: {INVARIANTS[name]}")
        show(f'Its warning says what was seen, and the line that fixes it. apply(exclude=["{name}"]) silences it.')
        return 0
    from compatfix.source import files

    text = files.read("-").text.strip() if text == "-" else text
    if not show_known(text):
        if len(text.split()) == 1 and len(text) < 200:
            catalogue.checked(text)  # its error names the closest id
        raise CompatfixError("no known bug or removed name has this message")
    return 0


def show_known(text: str) -> bool:
    """Print what is known of an error or an argument's name, and tell whether anything is."""
    from compatfix.doctor import search

    rows, fixes = search.by_name(text)
    if not rows and not fixes:
        rows, fixes = search.by_error(text)
    for row in rows:
        _show_name(row)
    for meaning in (meanings := search.changed_meanings(text)):
        show(f"{meaning} `compatfix migrate` makes this change.", hanging=2)
    fixes = [fix for fix in fixes if fix.id not in {row.fix_id for row in rows}]
    if len(fixes) == 1 and not rows:
        _show_record(fixes[0])
        return True
    for fix in fixes:
        show(f"{fix.id} [{fix.severity}]", colour="bold")
        show(f"{fix.summary} Affected: {fix.releases()}. This environment: {_here(fix)}.", indent=2)
    return bool(rows or fixes or meanings)


def _here(fix: Fix) -> str:
    from compatfix.doctor.diagnosis import affected
    from compatfix.doctor.pins import environment

    return _HERE[affected(fix, environment.read_stack()[0])]


def _show_name(row: Vanished) -> None:
    show(row.name, colour="bold")
    fate = "restores it" if row.restored else "does NOT restore it"
    show(f"Changed in {row.package} {row.since}. apply() {fate} ({row.fix_id}). Today: {row.instead}.", indent=2)


def _show_record(fix: Fix) -> None:
    show(fix.id, colour="bold")
    show(fix.summary)
    sections = {
        "Severity": f"{fix.severity}: {SEVERITIES[fix.severity]}.",
        "Only if": fix.only_if and f"{fix.only_if}.",
        "Symptom": fix.symptom,
        "Affected releases": fix.releases(),
        "This environment": _here(fix),
        "What apply() does": f"{fix.remedy} {fix.advice}",
        "Requires": ", ".join(fix.requires),
        "Tested only on substitute hardware": fix.stand_in,
        "Upstream": fix.upstream,
    }
    for title, text in sections.items():
        if text:
            print()
            show(title, colour="bold")
            show(text, indent=2)
