"""`compatfix diff`: whether two runs trained the same model in their first steps, or where and why they part."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any, NamedTuple

from compatfix.comparing import causes, comparing, reading
from compatfix.comparing.causes import Cause
from compatfix.comparing.comparing import Difference, Part
from compatfix.core.terminal import show
from compatfix.errors import CompatfixError

_SHOWN = 5  # causes


class Answer(NamedTuple):
    """`found` is None if the runs are the same for so many `steps`, in all but what was `not_compared`."""

    found: Difference | None
    steps: int
    causes: list[Cause]
    not_compared: tuple[str, ...] = ()

    @property
    def differs(self) -> bool:
        """Where the values are not known, a setting that can change them counts."""
        return self.found is not None or bool(self.not_compared and self.causes)


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser(
        "diff",
        help="say whether two runs trained the same model, and why not",
        epilog="Exit status: 0 if no difference was found, 1 if one was, 2 for bad usage or input.",
    )
    for name in ("A", "B"):
        parser.add_argument(name, help="a record, a checkpoint or a run's folder")
    parser.add_argument("--json", action="store_true", help="print JSON and nothing else")
    parser.set_defaults(main=main)


def main(options: argparse.Namespace) -> int:
    """Compare the two."""
    answer = compare(Path(options.A), Path(options.B))
    if options.json:
        print(json.dumps(_as_json(answer), indent=2))
    else:
        as_text(answer)
    return int(answer.differs)


def compare(*paths: Path) -> Answer:
    """For two records, checkpoints or folders."""
    one, other = parts = [_usable(path) for path in paths]
    starts = [part["trace"]["first_step"] for part in parts]
    if starts[0] != starts[1]:
        raise CompatfixError(
            f"the trace of {paths[0]} starts at step {starts[0]}, and that of {paths[1]} at {starts[1]}"
        )
    return _answer(one, other)


def _answer(one: Part, other: Part) -> Answer:
    whole = comparing.has_values(one) and comparing.has_values(other)
    if not whole:
        one, other = comparing.without_values(one), comparing.without_values(other)
    found = comparing.first(one, other)
    listed = causes.of(one, other, found) if found or whole else causes.unseen(one, other)
    return Answer(found, comparing.steps_compared(one, other), listed, () if whole else comparing.VALUES)


def _usable(path: Path) -> Part:
    file, part = reading.traced(path)
    try:
        comparing.validate(part if comparing.has_values(part) else comparing.without_values(part))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise CompatfixError(f"{file}: its trace is damaged ({type(error).__name__}: {str(error)[:80]})") from None
    return part


def _as_json(answer: Answer) -> dict[str, Any]:
    found = answer.found
    listed = [{key: value for key, value in cause._asdict().items() if key != "rank"} for cause in answer.causes]
    return {
        "same": None if answer.not_compared and not found else found is None,
        "not_compared": answer.not_compared,
        "stage": found and found.stage,
        "step": found and found.step,
        "steps_compared": answer.steps,
        "difference": found and found.what,
        "names": found.names if found else [],
        "causes": listed if answer.differs else [],
        "later": [] if answer.differs else listed,
    }


def as_text(answer: Answer) -> None:
    """For a person."""
    found, shown = answer.found, answer.causes[:_SHOWN]
    steps = f"the first {answer.steps} step{'s' * (answer.steps != 1)}"
    if found is None and answer.not_compared:
        show(f"The shapes, counts and learning rates of {steps} are the same.")
    elif found is None:
        show(f"The same for {steps}.", colour="green")
    else:
        when = f"in step {found.step}" if found.step else "at the start"
        first = "" if answer.not_compared else ", first"
        show(f"Different{first} in the {found.stage} {when}: {found.what}.", colour="red", hanging=2)
    if answer.not_compared:
        show(
            f"Not compared: the {', '.join(answer.not_compared[:-1])} and {answer.not_compared[-1]}. The record in a "
            "checkpoint leaves them out, to keep your data private. To compare them, record both runs with "
            "`compatfix run --record`.",
            hanging=2,
        )
    if shown:
        otherwise = (
            ("These settings differ, and can change the result:") if answer.not_compared else "Later steps may differ:"
        )
        show("Causes, likeliest first:" if found else otherwise, colour="bold")
    elif found:
        show("No recorded setting or known bug explains it. Look at the script, its data and its files.")
    for cause in shown:
        show(f"- {cause.text}.", 2, hanging=2)
        if cause.restore:
            show(
                f"To get A's result in B: {cause.restore}"
                if cause.kind != "randomness"
                else f"To be sure, {cause.restore}.",
                4,
            )
    if len(answer.causes) > _SHOWN:
        show(f"and {len(answer.causes) - _SHOWN} less likely, which --json lists", 2)
