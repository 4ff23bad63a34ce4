"""Whether two recorded runs are the same, from their calls and their traces together. This needs no torch."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from compatfix.comparing import INTERRUPTED, causes, comparing, reading
from compatfix.comparing.calls import CRASH, matching
from compatfix.comparing.calls import causes as causes_of_calls
from compatfix.comparing.causes import Cause
from compatfix.comparing.comparing import Difference
from compatfix.comparing.reading import Run
from compatfix.errors import CompatfixError

_DAMAGE = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError, StopIteration, RuntimeError)


class Answer(NamedTuple):
    """`found` is None if the runs are the same for so many `steps` and `calls`, in all but what was `not_compared`.

    `error` is that of a call or a program which failed in one run alone. `remarks` are on what was no difference.
    """

    found: Difference | None
    steps: int
    causes: list[Cause]
    not_compared: tuple[str, ...] = ()
    calls: int = 0
    remarks: tuple[str, ...] = ()
    error: str = ""

    @property
    def differs(self) -> bool:
        """Where the values are not known, a setting that can change them counts."""
        return self.found is not None or bool(self.not_compared and self.causes)


def compare(*paths: Path) -> Answer:
    """For two records, checkpoints or folders."""
    ours, theirs = runs = [_usable(path) for path in paths]
    traced = _of_traces(ours, theirs) if ours.is_traced and theirs.is_traced else Answer(None, 0, [])
    try:
        answer = _with_calls(ours, theirs, traced)
        crashes = [_crash(run) for run in runs]
        places = [str(call["place"]) for run in runs for call in run.record.get("calls", []) if call["what"] == CRASH]
    except _DAMAGE as error:
        raise CompatfixError(f"the calls in {paths[0]} or {paths[1]} are damaged ({_short(error)})") from None
    if bool(crashes[0]) != bool(crashes[1]):
        crash = crashes[1] or crashes[0]
        found = Difference("crash", 0, f"{'B' if crashes[1] else 'A'} ends with {crash}", place="".join(places[-1:]))
        return answer._replace(found=answer.found or found, error=crash, causes=answer.causes * bool(answer.found))
    if all(crashes):
        answer = answer._replace(
            remarks=(f"both runs fail, A with {crashes[0]} and B with {crashes[1]}", *answer.remarks)
        )
    if not (answer.found or answer.steps or answer.calls):
        why = f": {answer.remarks[0]}" if all(crashes) else ""
        raise CompatfixError(f"{paths[0]} and {paths[1]} have no call and no step in common{why}")
    return answer


def _crash(run: Run) -> str:
    status = run.record.get("status", 0)
    return "" if status in (0, *INTERRUPTED) else str(run.record.get("error") or f"exit status {status}")


def _short(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:80]}"


def _usable(path: Path) -> Run:
    run = reading.run_at(path)
    try:
        if run.is_traced:
            comparing.validate(run.part if comparing.has_values(run.part) else comparing.without_values(run.part))
    except _DAMAGE as error:
        raise CompatfixError(f"{run.file}: its trace is damaged ({_short(error)})") from None
    return run


def _of_traces(*runs: Run) -> Answer:
    parts, starts = [run.part for run in runs], [run.part["trace"]["first_step"] for run in runs]
    if starts[0] != starts[1]:
        raise CompatfixError(
            f"the trace of {runs[0].file} starts at step {starts[0]}, and that of {runs[1].file} at {starts[1]}"
        )
    whole = all(map(comparing.has_values, parts))
    ours, theirs = parts if whole else map(comparing.without_values, parts)
    found = comparing.first(ours, theirs)
    listed = causes.of(ours, theirs, found) if found or whole else causes.unseen(ours, theirs)
    return Answer(found, comparing.steps_compared(ours, theirs), listed, () if whole else comparing.VALUES)


def _with_calls(ours: Run, theirs: Run, traced: Answer) -> Answer:
    """The trace's difference comes before the calls that follow it, and explains those that were given other inputs."""
    runs = ours, theirs
    calls = [[call for call in run.record.get("calls", []) if call["what"] != CRASH] for run in runs]
    pairs = matching.paired(*calls)
    alone = len(calls[0]) + len(calls[1]) - 2 * len(pairs)
    pairs = [pair for pair in pairs if not traced.found or pair[0]["step"] < max(traced.found.step, 1)]
    outcome = matching.first(pairs, tuple(run.part["settings"]["run"]["dtype"] for run in runs if traced.steps))
    remarks = list(outcome.remarks)
    if alone and all("calls" in run.record for run in runs):
        remarks.append(f"{alone} of the calls were made in one run only, and are not compared")
    if any(run.record.get("is_cut") for run in runs):
        remarks.append("a record was full, so the later calls are not compared. Record a part of the program")
    if ours.is_traced != theirs.is_traced:
        remarks.append(f"only {'A' if ours.is_traced else 'B'} took an optimizer step")
    answer = traced._replace(calls=len(outcome.agreed), remarks=tuple(remarks))
    if traced.found and (not outcome.pair or matching.other_input(outcome.pair) is not None):
        return answer
    listed = causes_of_calls.of((ours.part, theirs.part), outcome)
    if not outcome.pair:
        return answer._replace(causes=[*traced.causes, *listed])
    error = next((call["raised"] for call in outcome.pair if "raised" in call), "")
    return answer._replace(found=outcome.found, causes=listed, error=error)
