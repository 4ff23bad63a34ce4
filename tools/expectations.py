"""What the records predict for a stack. The sweep and the test matrix both hold the probes to this."""

from __future__ import annotations

from collections.abc import Iterable

from compatfix.core import catalogue
from compatfix.core.fix import CHOICE, Fix
from compatfix.core.releases import OLDEST_SUPPORTED
from compatfix.core.versions import Span, Stack
from compatfix.doctor.verification import BROKEN, FINE, PATCHED, UNPATCHED, Task
from compatfix.fixes.loss.labels_shifted_twice import MODELS


def runnable(stack: Stack) -> list[Fix]:
    """The fixes whose probes must run: all whose packages are there, or on an unsupported stack those it has."""
    supported = Span(OLDEST_SUPPORTED["transformers"]).covers(stack["transformers"])
    present = [fix for fix in catalogue.records().values() if all(stack.get(package) for package in fix.packages)]
    return [fix for fix in present if supported or fix.affected(stack) or fix.id == "fsdp-bf16-autocast"]


def expected(fixes: Iterable[Fix], stack: Stack) -> dict[Task, str]:
    """The verdict that each probe must give, unpatched and patched. A matter of choice has no patch to try."""
    verdicts = {}
    for fix in fixes:
        affected = fix.affected(stack)
        verdicts[Task.of(fix, UNPATCHED)] = BROKEN if affected else FINE
        if fix.kind != CHOICE:
            verdicts[Task.of(fix, PATCHED)] = BROKEN if affected and not fix.mends(stack) else FINE
    return verdicts


def disagreement(task: Task, wanted: str, verdict: str, measured: str, stack: Stack) -> str | None:
    """How a result contradicts the record, if it does."""
    if verdict != wanted:
        return f"{task.fix_id}, {task.mode}: {verdict}, not {wanted} ({measured})"
    if task.fix_id == "labels-shifted-twice" and task.mode == UNPATCHED:  # it has a range for each model
        for name, span in MODELS.items():
            if (name in measured.replace(",", " ").split()) != span.covers(stack["transformers"]):
                return f"{task.fix_id}: {name} does not match its range ({measured})"
    return None
