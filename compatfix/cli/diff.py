"""`compatfix diff`: whether two runs of a program are the same, or where and why they part."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from compatfix.cli import explain
from compatfix.comparing.answers import Answer, compare
from compatfix.core.terminal import show

_SHOWN = 5  # causes


def register(commands: Any) -> None:
    """Add the command to the parser."""
    parser = commands.add_parser(
        "diff",
        help="say whether two runs are the same, and why not",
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


def _as_json(answer: Answer) -> dict[str, Any]:
    found = answer.found
    listed = [{key: value for key, value in cause._asdict().items() if key != "rank"} for cause in answer.causes]
    return {
        "same": None if answer.not_compared and not found else found is None,
        "not_compared": answer.not_compared,
        "stage": found and found.stage,
        "step": found and found.step,
        "place": (found and found.place) or None,
        "steps_compared": answer.steps,
        "calls_that_agree": answer.calls,
        "remarks": answer.remarks,
        "error": answer.error or None,
        "difference": found and found.what,
        "names": found.names if found else [],
        "causes": listed if answer.differs else [],
        "later": [] if answer.differs else listed,
    }


def as_text(answer: Answer) -> None:
    """For a person."""
    found, shown = answer.found, answer.causes[:_SHOWN]
    steps = f"the first {answer.steps} step{'s' * (answer.steps != 1)}"
    calls = f"{answer.calls} call{'s' * (answer.calls != 1)}"
    if found is None and answer.not_compared:
        show(f"The shapes, counts and learning rates of {steps} are the same.")
    elif found is None:
        compared = [calls] * bool(answer.calls) + [steps] * bool(answer.steps)
        show(f"The same for {' and '.join(compared)}.", colour="green")
    elif found.stage == "crash":
        show(f"Different{found.place and f' at {found.place}'}: {found.what}", colour="red", hanging=2)
    elif found.place:
        show(f"Different, first in the {found.stage}:", colour="red")
        show(f"{found.place}: {found.what}.", 2, hanging=2)
    else:
        when = f"in step {found.step}" if found.step else "at the start"
        first = "" if answer.not_compared else ", first"
        show(f"Different{first} in the {found.stage} {when}: {found.what}.", colour="red", hanging=2)
    if found and answer.calls:
        show(f"{calls} agreed before that.")
    for remark in answer.remarks[:_SHOWN] if not found else ():
        show(f"Note: {remark}.", hanging=2)
    if answer.not_compared:
        show(
            f"Not compared: the {', '.join(answer.not_compared[:-1])} and {answer.not_compared[-1]}. The record in a "
            "checkpoint leaves them out, to keep your data private. To compare them, record both runs with "
            "`compatfix run --record`.",
            hanging=2,
        )
    if shown:
        otherwise = (
            ("These settings differ, and can change the result:")
            if answer.not_compared
            else f"{'Later steps' if answer.steps else 'Other inputs'} may differ:"
        )
        show("Causes, likeliest first:" if found else otherwise, colour="bold")
    elif found and not answer.error:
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
    if answer.error and found and found.stage != "crash" and answer.error not in found.what:
        show(f"One run then ends with {answer.error}", hanging=2)
    if answer.error and not explain.show_known(answer.error):
        show("No known bug or removed name has this error's message.")
