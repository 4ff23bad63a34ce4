"""Which bugs hit a run, and which may have.

Crashes and lost time are no concern, except a crash that awaits the resume of a run which stopped early.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from compatfix.core import catalogue
from compatfix.core.fix import FAULT, SEVERITIES, Fix
from compatfix.core.versions import Unpinned
from compatfix.doctor import diagnosis
from compatfix.doctor.circumstances import CIRCUMSTANCES
from compatfix.doctor.circumstances.answers import CHECK, Answer, agreed, every
from compatfix.doctor.folders import harm
from compatfix.doctor.folders.run import SavedRun
from compatfix.source.documents import strings

HIT, MAY_HAVE = "hit", "may have"
WATCH = "watch"


class Concern(NamedTuple):
    """`advice` is what to do about a hit, or else what would settle it. Only a hit has an `action`."""

    fix: Fix
    verdict: str
    why: str
    advice: str
    action: str | None = None


def find(parts: list[SavedRun]) -> list[Concern]:
    """The hits and then the rest, each worst first. Of a run's parts, the one that fared worst counts."""
    last, found = parts[-1], []
    mended = set(strings(last.folder.record.get("mended")))
    distinct = list({_setting(part): part for part in parts}.values())
    judges = [_Judge(part) for part in distinct]
    for fix in catalogue.records().values():
        if fix.kind == FAULT and _matters(fix, last):
            # A crash that is still to come has not hit yet.
            certain = fix.id not in mended and fix.severity not in ("crash", "waste")
            concerns = [one for judge in judges if (one := judge.concern(fix, certain))]
            found += sorted(concerns, key=lambda one: one.verdict != HIT)[:1]
    if warnings := strings(last.folder.record.get("warnings")):
        why = "compatfix warned during the run: " + " ".join(warning[:500] for warning in warnings[:10])
        found.append(Concern(catalogue.load(WATCH), MAY_HAVE, why, "Check whether you meant that."))
    return sorted(found, key=lambda one: (one.verdict != HIT, list(SEVERITIES).index(one.fix.severity)))


def _setting(run: SavedRun) -> str:
    """A run that was pre-empted often has many parts that compatfix treated alike."""
    return repr([run.is_last, *(item for item in run.part.items() if not item[0].endswith("_step"))])


def _matters(fix: Fix, run: SavedRun) -> bool:
    """The only crash that can concern a run which got under way is one that awaits its resume."""
    if fix.severity not in ("crash", "waste"):
        return True
    return run.history.finished is False and not run.folder.is_checkpoint and "resumed" in fix.bites_if[0]


def is_cleared(fix: Fix, run: SavedRun) -> bool:
    """Whether compatfix had the bug in hand throughout this part, or it could not arise there."""
    if run.part.get("loop") == "accelerate" and any(
        hook.module.startswith("transformers.trainer") for hook in fix.hooks
    ):
        return True  # it needs Trainer
    in_hand = {*strings(run.part.get("applied")), *strings(run.part.get("mended"))}
    return fix.id in in_hand and fix.id not in strings(run.part.get("aside"))


def _where_to_look(run: SavedRun, circumstance: str) -> str:
    """The check needs a loss that repeats, and a step that can be undone."""
    look = CIRCUMSTANCES[circumstance].look
    if look == CHECK and run.generates:
        return "the first logged loss and grad_norm of a short run with compatfix.apply(), against this run's"
    if look == CHECK and run.runs_on("DEEPSPEED", "FSDP", "XLA", "TPU", "MEGATRON_LM"):
        return "the first logged loss and grad_norm of a short run on one plain device, against this run's"
    return look


class _Judge:
    """Holds the records against one part of a run, on each release that it may have had."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self.holds = cache(lambda name, version: CIRCUMSTANCES[name].test(run, version))

    def concern(self, fix: Fix, certain: bool) -> Concern | None:
        run = self.run
        if is_cleared(fix, run):
            return None
        awaited = "resumed" if fix.severity == "crash" else ""
        answers: list[Answer] = []
        open_questions: dict[str, None] = {}
        for version in run.releases:
            affected = diagnosis.affected(fix, {**run.stack, "transformers": version})
            ways = [] if affected is False else fix.bites_if
            results = [{name: None if name == awaited else self.holds(name, version) for name in way} for way in ways]
            bites = [every(result.values()) for result in results]
            answers.append(every([affected, True if True in bites else None if None in bites else False]))
            if None in bites and True not in bites:
                open_questions.update({name: None for name, held in results[bites.index(None)].items() if held is None})
        answer = agreed(answers)
        if answer is False:
            return None
        # Where compatfix was turned off, the loss is not the one that the tables describe.
        if answer and certain and not (fix.id in strings(run.part.get("aside")) and ["misscaled"] in fix.bites_if):
            amount, action, advice = harm.of(fix, run)
            return Concern(fix, HIT, amount, advice, action)
        return self._doubt(fix, list(open_questions), len(set(answers)) > 1)

    def _doubt(self, fix: Fix, questions: list[str], by_release: bool) -> Concern:
        run = self.run
        conditions = [CIRCUMSTANCES[name].words for name in questions]
        places = [_where_to_look(run, name) for name in questions]
        unknown = [name for name in fix.packages if isinstance(run.stack[name], Unpinned)]
        if versions := [name for name in unknown if name != "transformers" or by_release]:
            conditions.append(f"the run had {'an affected release' if by_release else fix.releases()}")
            places.append(f"the run's version of {' and '.join(versions)}, given with -r")
        if not conditions:
            conditions, places = ["compatfix did not fix it in every part of the run"], ["compatfix.json"]
        why = f"{fix.summary} Only if {', and '.join(conditions)}."
        return Concern(fix, MAY_HAVE, why, f"To find out, check {' and '.join(dict.fromkeys(places))}.")
