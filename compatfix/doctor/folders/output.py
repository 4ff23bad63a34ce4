"""The answer about a run, for a person and for a program."""

from __future__ import annotations

import textwrap
from itertools import groupby
from typing import Any

from compatfix.core import catalogue
from compatfix.core.fix import FAULT
from compatfix.core.tensors import listed
from compatfix.core.terminal import printable, show
from compatfix.core.versions import caveats
from compatfix.doctor.folders.concerns import HIT, WATCH, Concern
from compatfix.doctor.folders.run import SavedRun
from compatfix.doctor.output import named_version
from compatfix.source.documents import strings

_IN_FULL = 3  # bugs that the short answer describes


def remarks(run: SavedRun) -> list[str]:
    """What weakens the answer, and a run that died without a bug's help."""
    found = [*run.folder.remarks, *caveats(run.stack)]
    if not run.has_arguments:
        found.append("without training_args.bin, most of the run's options are not known")
    if run.history.dead_from:
        found.append(f"the loss or gradient is not finite from step {run.history.dead_from}, and still at the end")
    return found


def as_json(run: SavedRun, concerns: list[Concern]) -> dict[str, Any]:
    """The keys that a run adds."""
    entries = [
        {
            "id": concern.fix.id,
            "verdict": concern.verdict,
            "why": printable(concern.why),
            "severity": concern.fix.severity,
            "action": concern.action,
            "advice": concern.advice,
        }
        for concern in concerns
    ]
    facts = {
        "architecture": run.architecture or None,
        "gradient_accumulation_steps": run.accumulation,
        "ranks": run.ranks,
        "step": run.history.step or None,
        "finished": run.history.finished,
        "mended": _mended(run),
    }
    return {"concerns": entries, "run": facts}


def _mended(run: SavedRun) -> list[str]:
    return [string for string in strings(run.folder.record.get("mended")) if string in catalogue.INDEX]


def as_text(run: SavedRun, concerns: list[Concern], detail: bool) -> None:
    """The answer, each bug with what to do about it, and a count of what the folder does not show."""
    hits = [concern for concern in concerns if concern.verdict == HIT]
    doubts = [concern for concern in concerns if concern.verdict != HIT and concern.fix.id != WATCH]
    answer = f"{len(hits)} known bug{'s' * (len(hits) > 1)} affected this run."
    show(answer if hits else "The folder shows no known bug that affected this run.", colour="bold")
    for one in hits if detail else hits[:_IN_FULL]:
        show(one.fix.id, 2, "red")
        show(one.why, 4)
        show(one.advice, 4, "bold")
    if hits[_IN_FULL:] and not detail:
        show(f"Also {listed([hit.fix.id for hit in hits[_IN_FULL:]], 3)}.", 2, "red", 2)
    for warned in (concern.why for concern in concerns if concern.fix.id == WATCH):
        show(warned if detail else textwrap.shorten(warned, 300, placeholder=" ..."), colour="yellow", hanging=2)
    if detail:
        _show_the_rest(run, concerns, doubts)
    elif doubts:
        print()
        show(f"Bugs that could not be checked from this folder: {len(doubts)}. --all lists them.")
    print()
    if fixed := _mended(run):
        show(f"Fixed by compatfix in this run: {listed(fixed, len(fixed) if detail else 4)}.", hanging=2)
    show(f"The run: {_described(run)}.", hanging=2)
    for remark in remarks(run):
        show(f"Note: {remark}.", colour="yellow")


def _show_the_rest(run: SavedRun, concerns: list[Concern], doubts: list[Concern]) -> None:
    for severity, members in groupby(doubts, lambda one: one.fix.severity):
        print()
        show(f"Could not be checked: {severity}", colour="bold")
        for one in members:
            show(f"{one.fix.id}: {one.why} {one.advice}", 2, hanging=4)
    named = {*_mended(run), *(concern.fix.id for concern in concerns)}
    rest = [fix.id for fix in catalogue.records().values() if fix.kind == FAULT and fix.id not in named]
    print()
    show(f"The other {len(rest)} known bugs are ruled out.")


def _described(run: SavedRun) -> str:
    ending = {True: "finished at", False: "saved at", None: "at"}[run.history.finished]
    facts = [
        *(named_version(name, version) for name, version in run.stack.items() if version),
        run.architecture,
        run.accumulation and f"gradient_accumulation_steps {run.accumulation}",
        run.ranks and f"{run.ranks} rank{'s' * (run.ranks > 1)}",
        run.history.step and f"{ending} step {run.history.step}",
    ]
    return ", ".join(str(one) for one in facts if one)
