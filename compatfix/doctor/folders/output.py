"""The answer about a run, for a person and for a program."""

from __future__ import annotations

from itertools import groupby
from typing import Any

from compatfix.core import catalogue
from compatfix.core.record import FAULT
from compatfix.core.versions import caveats
from compatfix.doctor.folders.concerns import HIT, Concern
from compatfix.doctor.folders.run import SavedRun
from compatfix.doctor.output import named_version
from compatfix.doctor.sources.documents import strings
from compatfix.doctor.terminal import printable, show


def remarks(run: SavedRun) -> list[str]:
    """What weakens the answer, and a run that died without a fault's help."""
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
            "id": one.fix.id,
            "verdict": one.verdict,
            "why": printable(one.why),
            "severity": one.fix.severity,
            "action": one.action,
            "advice": one.advice,
        }
        for one in concerns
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
    return [one for one in strings(run.folder.record.get("mended")) if one in catalogue.BY_ID]


def as_text(run: SavedRun, concerns: list[Concern], detail: bool) -> None:
    """Hits first, each with what to do, and last what the answer rests on."""
    hits, doubts = ([one for one in concerns if (one.verdict == HIT) == wanted] for wanted in (True, False))
    show("Hit this run" if hits else "No known fault is shown to have hit this run.", colour="bold")
    for one in hits:
        show(f"{one.fix.id} [{one.fix.severity}]", 2, "red")
        show(one.advice, 4, "bold")
        show(one.why, 4)
    for severity, members in groupby(doubts, lambda one: one.fix.severity):
        print()
        show(f"May have: {severity}", colour="bold")
        for one in members:
            why = one.why if detail else one.why.removeprefix(f"{one.fix.summary} ")
            show(f"{one.fix.id}: {why} {one.advice}", 2, hanging=4)
    print()
    if mended := _mended(run):
        show(f"Mended by compatfix: {', '.join(mended)}.", hanging=2)
    named = {*mended, *(one.fix.id for one in concerns)}
    rest = [fix.id for fix in catalogue.FIXES if fix.kind == FAULT and fix.id not in named]
    others = ", ".join(rest) if detail else f"the other {len(rest)} known faults, which --all names"
    show(f"Cannot have: {others}.", hanging=2)
    show(f"The run: {_described(run)}.", hanging=2)
    for remark in remarks(run):
        show(f"Note: {remark}.", colour="yellow")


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
